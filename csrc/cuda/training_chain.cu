#include "cuda/training_chain.h"

namespace dcf {

void Workspace::lend(const Queue& queue, const std::function<void(const Queue&)>& launch) {
  constexpr size_t kAlignment = 512;  // as torch's allocator gives
  size_t used = 0;
  const auto allocate = [&](size_t bytes) -> void* {
    const size_t start = used;
    used += round_up(bytes, kAlignment);
    if (bytes == 0) return nullptr;
    return used <= size ? memory + start : queue.allocate(bytes);
  };
  launch(Queue{queue.device, queue.stream, std::ref(allocate)});
  if (used > wanted) wanted = used;
}

}  // namespace dcf
