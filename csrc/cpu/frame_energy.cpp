#include "cpu/frame_energy.h"

#include "cpu/logmel_frames.h"
#include "cpu/parallel.h"

namespace dcf {

void frame_energy(const LogMel& op, float* energies) {
  const int parts = frame_parts(op);
  const FrameWorkspaces workspaces(op, parts, 0, 0);
  parallel_for(op.clips * op.frames, parts, [&](int part, int64_t begin, int64_t end) {
    const FrameWorkspace work = workspaces.prepare(part, 1);
    FrameReader reader(op, begin, end, work.staging);
    for (FrameGroup group; reader.next(group);) {
      prepare_frames(op, group, work.prepared);
      Vec sums[kLanes] = {};
      for (int n = 0; n < op.frame_length; n += kLanes) {
        // A prepared frame is followed by zeros.
        const Vec taps = load_first(work.window + n, std::min(kLanes, op.frame_length - n));
        DCF_UNROLL
        for (int lane = 0; lane < kLanes; ++lane) {
          const Vec windowed = load(group.samples[lane] + n) * taps;
          sums[lane] += windowed * windowed;
        }
      }
      store_first(energies + group.clip[0] * op.frames + group.frame[0], row_sums(sums), group.count);
    }
  });
}

}  // namespace dcf
