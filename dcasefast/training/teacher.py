"""Teachers for unlabelled clips: moving averages of the student, whose scores it learns on an altered copy.

`prepare(step)` is the host's part of each; a CUDA graph can replay the rest.
"""

import copy
import dataclasses
import math
from typing import cast

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..data.labels.pseudo_sheet import THRESHOLD
from ..models import Model, Outputs
from ..models.committee import Committee
from ..models.measured import to_channels_last
from ..models.run import Run
from .batches.augmentation import unaltered
from .batches.feeding import Batches
from .batches.remix import Remix, identity_scaler
from .class_balance import ClassBalance
from .clip_memory import ClipMemory
from .losses import Examples
from .plan import TrainingPlan
from .spare_head import SpareHead

_LEAST_CONFIDENCE = 0.5  # of a sharpened label
# The part of a teacher's loss that goes to the model's own head, and not to the spare one.
_OWN_HEAD_SHARE = 0.2
_FRAME_SHARPNESS, _TAG_SHARPNESS = 2, 4  # multiply the teacher's logits
_TAG_WEIGHT = 0.25


class Teacher:
    """The student is the run's model, or those of its networks that are pupils."""

    has_spare_heads = True

    def __init__(self, run: Run, plan: TrainingPlan, remix: Remix, device: torch.device) -> None:
        self.pupils = self._pupils_among(run.model.learners())
        self._student = Committee(self.pupils) if len(self.pupils) > 1 else self.pupils[0]
        self.model = copy.deepcopy(self._student).requires_grad_(False).to(device)
        if not plan.fused:
            to_channels_last(self.model)
        self._single_label = run.single_label
        self._plan, self._remix = plan, remix
        self._weight, self._pull = torch.zeros((), device=device), torch.zeros((), device=device)
        self.statistics: list[Tensor] = []  # beside batch norm's, what ranks must average
        heads = [SpareHead(one.step_width, len(run.classes)) for one in self.pupils if self.has_spare_heads]
        self.heads = nn.ModuleList(heads).to(device)

    def _pupils_among(self, learners: list[Model]) -> list[Model]:
        """The networks that learn from the teacher. The others get the labelled examples alone."""
        return learners

    def prepare(self, step: int) -> None:
        self._remix.prepare(step)
        ramp_steps = self._plan.consistency_ramp * self._plan.steps
        risen = step / ramp_steps if step < ramp_steps else 1
        self._weight.fill_(self._plan.consistency * math.exp(-5 * (1 - risen) ** 2))
        # A plain mean of the students so far, until the moving average has a shorter memory than that.
        self._pull.fill_(max(1 - self._plan.teacher_decay, 1 / (step + 1)))

    def for_student(self, batch: Examples) -> Examples:
        """The student's inputs, with the teacher's targets."""
        raise NotImplementedError

    def teach(self, learner: Model, taught: Examples) -> tuple[Outputs, Tensor]:
        """The outputs of one of the pupils, and its loss on the teacher's targets."""
        if not self.has_spare_heads:
            own = learner(taught.inputs, taught.lengths)
            return own, self.loss(own, taught)
        steps = learner.embed(taught.inputs)
        padding = learner.padding_of(steps, taught.lengths)
        own = learner.outputs(steps, padding)
        head = cast(SpareHead, self.heads[self.pupils.index(learner)])
        spare = head.outputs_of(learner, steps, padding)
        return own, self.loss(spare, taught).lerp(self.loss(own, taught), _OWN_HEAD_SHARE)

    def loss(self, outputs: Outputs, taught: Examples) -> Tensor:
        raise NotImplementedError

    @torch.no_grad()
    def follow(self) -> None:
        """Moves the teacher towards the student."""
        own = self._averaged(self.model)
        gaps = torch._foreach_sub(self._averaged(self._student), own)
        torch._foreach_mul_(gaps, self._pull)
        torch._foreach_add_(own, gaps)

    def _averaged(self, model: torch.nn.Module) -> list[Tensor]:
        return list(model.parameters())


class MeanTeacher(Teacher):
    """That of Tarvainen and Valpola (arXiv 1703.01780), as the DESED baseline uses it.

    It scores the whole batch, with batch statistics of its own, and the student must match its scores.
    """

    has_spare_heads = False

    def __init__(self, run: Run, plan: TrainingPlan, rows: dict[str, int], pool: Batches) -> None:
        """`rows` counts this rank's examples from each pool, and `pool` gives the unlabelled ones."""
        device = pool.device
        scaler = identity_scaler(*run.mean.shape).to(device)
        remix = Remix(unaltered(plan), run.min_frames, scaler, sum(rows.values()), rows["unlabelled"])
        super().__init__(run, plan, remix, device)
        self._count = rows["unlabelled"]
        self.model.train()

    @torch.no_grad()
    def for_student(self, batch: Examples) -> Examples:
        of_clips, of_frames = self._scores(self.model(batch.inputs, batch.lengths))
        return self._remix(batch._replace(clip_targets=of_clips, frame_targets=of_frames))

    def loss(self, outputs: Outputs, taught: Examples) -> Tensor:
        of_clips, of_frames = self._scores(outputs)
        errors = F.mse_loss(of_clips, taught.clip_targets) + F.mse_loss(of_frames, taught.frame_targets)
        return self._weight * errors

    def _scores(self, outputs: Outputs) -> list[Tensor]:
        logits = outputs.clip_logits.float(), outputs.frame_logits.float()
        return [part.softmax(-1) if self._single_label else part.sigmoid() for part in logits]


class TaggingTeacher(MeanTeacher):
    """A mean teacher for the frames, whose clip scores become nearly hard tags of the unlabelled examples.

    With agreement alone, the scores of sounds that are hard to recognise sink as the training goes on.
    """

    has_spare_heads = True

    @torch.no_grad()
    def for_student(self, batch: Examples) -> Examples:
        outputs = self.model(batch.inputs, batch.lengths)
        tags = _sharpened(outputs.clip_logits, _TAG_SHARPNESS)
        return self._remix(
            batch._replace(clip_targets=tags, frame_targets=outputs.frame_logits.float().sigmoid())
        )

    def loss(self, outputs: Outputs, taught: Examples) -> Tensor:
        logits, tags = outputs.clip_logits[-self._count :].float(), taught.clip_targets[-self._count :]
        of_frames = F.mse_loss(outputs.frame_logits.float().sigmoid(), taught.frame_targets)
        return self._weight * (_TAG_WEIGHT * F.binary_cross_entropy_with_logits(logits, tags) + of_frames)


class _PlainTeacher(Teacher):
    """Labels the unlabelled examples as they are. They are then augmented like labelled ones."""

    def __init__(self, run: Run, plan: TrainingPlan, rows: dict[str, int], pool: Batches) -> None:
        """`rows` counts this rank's examples from each pool, and `pool` gives the unlabelled ones."""
        count, self._scaler = rows["unlabelled"], run.scaler().to(pool.device)
        settings = dataclasses.replace(plan, mixup_on="features") if plan.mixup_on == "waveforms" else plan
        remix = Remix(settings, run.min_frames, self._scaler, count, count, run.single_label)
        super().__init__(run, plan, remix, pool.device)
        self._count = count
        self.model.eval()

    @torch.no_grad()
    def for_student(self, batch: Examples) -> Examples:
        labelled, plain = batch.inputs[: -self._count], batch.inputs[-self._count :]
        lengths = None if batch.lengths is None else batch.lengths[-self._count :]
        of_clips, of_frames = self._targets(self.model(plain, lengths))
        mean, scale = self._scaler.unsqueeze(2)
        altered = self._remix(Examples(plain / scale + mean, of_clips, of_frames, lengths))
        if batch.lengths is not None and altered.lengths is not None:
            lengths = torch.cat([batch.lengths[: -self._count], altered.lengths])
        return altered._replace(inputs=torch.cat([labelled, altered.inputs]), lengths=lengths)

    def _targets(self, outputs: Outputs) -> tuple[Tensor, Tensor]:
        """Those of the clips and those of the frames."""
        raise NotImplementedError

    def _averaged(self, model: torch.nn.Module) -> list[Tensor]:
        statistics = [buffer for name, buffer in model.named_buffers() if ".running_" in name]
        return [*model.parameters(), *statistics]


class LabellingTeacher(_PlainTeacher):
    """For a classifier: FixMatch (Sohn et al., arXiv 2001.07685) with soft labels."""

    def __init__(self, run: Run, plan: TrainingPlan, rows: dict[str, int], pool: Batches) -> None:
        super().__init__(run, plan, rows, pool)
        # As parts of the teacher's model, these are saved in checkpoints.
        self._balance = ClassBalance(len(run.classes), pool.batch_size).to(pool.device)
        self.model.add_module("balance", self._balance)
        self.statistics = list(self._balance.buffers())
        self._memory = ClipMemory.of(pool, len(run.classes), plan.steps)
        if self._memory:
            self.model.register_buffer("clip_scores", self._memory.scores)
            self.statistics.append(self._memory.scores)

    def _pupils_among(self, learners: list[Model]) -> list[Model]:
        """Each clip is given a class, even in a pool of other sounds. The last network is spared that."""
        return learners[:-1] or learners

    def _targets(self, outputs: Outputs) -> tuple[Tensor, Tensor]:
        """Where the teacher is unsure they are zero, and teach nothing."""
        scores = outputs.clip_logits.float().nan_to_num().softmax(1)  # an fp16 overflow must not be kept
        if self._memory:
            scores = self._memory.recall(scores)
        labels = self._balance(scores)
        labels = labels * (labels.amax(1, keepdim=True) >= _LEAST_CONFIDENCE)
        return labels, labels[:, None][:, :0]

    def loss(self, outputs: Outputs, taught: Examples) -> Tensor:
        logits = outputs.clip_logits[-self._count :].float()
        return self._weight * F.cross_entropy(logits, taught.clip_targets)


class DetectingTeacher(_PlainTeacher):
    """For a detector: sharpened frame scores, which are soft pseudo-labels with times."""

    def _targets(self, outputs: Outputs) -> tuple[Tensor, Tensor]:
        of_frames = _sharpened(outputs.frame_logits, _FRAME_SHARPNESS)
        return of_frames.amax(1), of_frames

    def loss(self, outputs: Outputs, taught: Examples) -> Tensor:
        logits = outputs.frame_logits[-self._count :].float()
        return self._weight * F.binary_cross_entropy_with_logits(logits, taught.frame_targets)


def _sharpened(logits: Tensor, sharpness: float) -> Tensor:
    """Scores, pushed towards 1 from the threshold of pseudo-labels up, and towards 0 below it."""
    return (sharpness * (logits.float() - math.log(THRESHOLD / (1 - THRESHOLD)))).sigmoid()


TEACHERS = {
    "mean": MeanTeacher,
    "tagging": TaggingTeacher,
    "labelling": LabellingTeacher,
    "detecting": DetectingTeacher,
}
