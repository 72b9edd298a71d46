#include "common/mixup_batch.h"

#include "bindings/module.h"

namespace dcf {
namespace {

// Lets the kernels index within a tile of frames in 32 bits.
constexpr int64_t kMaxRowValues = 1 << 24, kMaxFrames = 1 << 30;
constexpr int64_t kMaxRows = int64_t{1} << 62;

template <class Record>
const Record* records(const char* name, const Array& array) {
  constexpr int64_t words = sizeof(Record) / sizeof(int64_t);
  require(array.shape.size() == 2 && array.shape[1] == words, name, "has the wrong shape");
  return reinterpret_cast<const Record*>(array.dense<const int64_t>(name, array.size()));
}

struct AugmentedExample {
  Example example;
  Augmentation augmentation;
};

void batch(py::handle queue, const Array& features, const Array& spans, const Array& scaler,
           const Array& clip_targets, const Array& frame_targets, const Array& run_starts,
           const Array& places, const Array& padding, const Array& plan, const Array& inputs,
           const Array& mixed_clip_targets, const Array& mixed_frame_targets) {
  require(features.shape.size() == 3 && features.size() > 0, "features",
          "must be (rows, channels, mels) and not empty");
  require(clip_targets.shape.size() == 2 && clip_targets.shape[0] > 0, "clip_targets",
          "must be (clips, classes) with at least one clip");
  require(inputs.shape.size() == 4 && inputs.shape[2] > 0 && inputs.shape[2] <= kMaxFrames, "frames",
          "must be between 1 and 2^30");
  const int64_t width = features.shape[1] * features.shape[2], classes = clip_targets.shape[1];
  require(width <= kMaxRowValues && classes <= kMaxRowValues, "a frame", "has over 2^24 bands or classes");
  MixupBatch op{};
  op.spans = records<Span>("spans", spans);
  op.augments = plan.shape.size() == 2 && plan.shape[1] == sizeof(AugmentedExample) / sizeof(int64_t);
  op.plan = op.augments ? reinterpret_cast<const int64_t*>(records<AugmentedExample>("plan", plan))
                        : reinterpret_cast<const int64_t*>(records<Example>("plan", plan));
  op.values = features.size();
  op.bank_rows = features.shape[0];
  op.clips = spans.shape[0];
  op.batch = plan.shape[0];
  op.frames = inputs.shape[2];
  op.channels = features.shape[1];
  op.mels = features.shape[2];
  op.classes = classes;
  op.features = features.dense<const float>("features", features.size());
  if (places.given) {
    op.places = records<Place>("places", places);
    require(places.shape[0] == op.clips, "places", "must have one row for each span");
    op.padding = padding.dense_or_null<const float>("padding", width);
    // The rows only count frames now, unless each has targets of its own.
    const bool has_rows = frame_targets.shape.size() == 2 && !run_starts.given;
    op.bank_rows = has_rows ? frame_targets.shape[0] : kMaxRows;
  }
  op.mean = scaler.dense<const float>("scaler", 2 * width);
  op.scale = op.mean + width;
  require(clip_targets.shape[0] == op.clips, "clip_targets", "must have one row for each span");
  op.clip_targets = clip_targets.dense<const float>("clip_targets", op.clips * classes);
  op.inputs = inputs.dense<float>("inputs", op.batch * op.frames * width);
  op.mixed_clip_targets = mixed_clip_targets.dense<float>("mixed_clip_targets", op.batch * classes);
  if (frame_targets.given) {
    op.runs = run_starts.given ? run_starts.size() : op.bank_rows;
    require(frame_targets.shape.size() == 2 && op.runs > 0, "frame_targets",
            "must be (rows, classes) and not empty");
    op.run_starts = run_starts.dense_or_null<const int64_t>("run_starts", op.runs);
    op.frame_targets = frame_targets.dense<const float>("frame_targets", op.runs * classes);
    op.mixed_frame_targets =
        mixed_frame_targets.dense<float>("mixed_frame_targets", op.batch * op.frames * classes);
  }
  launch_kernel("mixup_batch", queue, [&](auto& on) { mixup_batch(op, on); });
}

const Binding binding([](py::module_& module) { module.def("mixup_batch", batch); });

}  // namespace
}  // namespace dcf
