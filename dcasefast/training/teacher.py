"""The mean teacher of Tarvainen and Valpola (arXiv 1703.01780), as the DESED baseline uses it."""

import copy
import math

import torch
import torch.nn.functional as F
from torch import Tensor

from ..models import Outputs
from ..models.run import Run
from .batches.remix import Remix, identity_scaler
from .losses import Examples
from .plan import TrainingPlan


class MeanTeacher:
    """A moving average of the student, whose scores for a batch the student must match on an altered copy.

    `prepare(step)` is the host's part; a CUDA graph can replay the rest.
    """

    def __init__(self, run: Run, plan: TrainingPlan, rows: dict[str, int], device: torch.device) -> None:
        """The student is the run's model. `rows` counts this rank's examples from each pool."""
        self.model = copy.deepcopy(run.model).requires_grad_(False).to(device).train()
        if not plan.fused:
            self.model.to(memory_format=torch.channels_last)
        self._student, self._single_label, self._plan = run.model, run.single_label, plan
        scaler = identity_scaler(*run.mean.shape).to(device)
        self._remix = Remix(plan, run.min_frames, scaler, sum(rows.values()), rows["unlabelled"])
        self._ramp_steps = plan.consistency_ramp * plan.steps
        self._weight, self._pull = torch.zeros((), device=device), torch.zeros((), device=device)

    def prepare(self, step: int) -> None:
        self._remix.prepare(step)
        risen = step / self._ramp_steps if step < self._ramp_steps else 1
        self._weight.fill_(self._plan.consistency * math.exp(-5 * (1 - risen) ** 2))
        # A plain mean of the students so far, until the moving average has a shorter memory than that.
        self._pull.fill_(max(1 - self._plan.teacher_decay, 1 / (step + 1)))

    @torch.no_grad()
    def lesson(self, batch: Examples) -> Examples:
        """The student's inputs, with the teacher's scores as their targets."""
        of_clips, of_frames = self._scores(self.model(batch.inputs, batch.lengths))
        return self._remix(batch._replace(clip_targets=of_clips, frame_targets=of_frames))

    def loss(self, outputs: Outputs, lesson: Examples) -> Tensor:
        of_clips, of_frames = self._scores(outputs)
        errors = F.mse_loss(of_clips, lesson.clip_targets) + F.mse_loss(of_frames, lesson.frame_targets)
        return self._weight * errors

    @torch.no_grad()
    def follow(self) -> None:
        """Moves the teacher's parameters towards the student's. Its batch statistics are its own."""
        own: list[Tensor] = list(self.model.parameters())
        gaps = torch._foreach_sub(list(self._student.parameters()), own)
        torch._foreach_mul_(gaps, self._pull)
        torch._foreach_add_(own, gaps)

    def _scores(self, outputs: Outputs) -> list[Tensor]:
        logits = outputs.clip_logits.float(), outputs.frame_logits.float()
        return [part.softmax(-1) if self._single_label else part.sigmoid() for part in logits]
