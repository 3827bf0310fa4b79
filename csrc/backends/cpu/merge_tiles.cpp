#include "backends/cpu/copy_lifetime.h"
#include "backends/cpu/passes.h"

namespace tlt::cpu {
namespace {

bool is_duplicate(const Kernel& kernel, const Copy& copy) {
  const Buffer& source = kernel.buffer(copy.source.buffer);
  const Buffer& target = kernel.buffer(copy.target.buffer);
  return (source.space == Space::Shared || source.space == Space::Fragment) &&
         source.dtype() == target.dtype() && source.sizes == target.sizes &&
         copy.source == source.whole();
}

void merge_in(Block& block, Kernel& kernel, Context& context) {
  // Backwards, so that erasing a copy moves only what is done with.
  for (size_t i = block.size(); i-- > 0;) {
    for (Block* inner : blocks_of(block[i])) merge_in(*inner, kernel, context);
    const auto* copy = block[i].as<Copy>();
    if (copy == nullptr || !is_duplicate(kernel, *copy)) continue;
    const std::vector<size_t> readers = readers_of_copy(kernel, block, i);
    if (readers.empty()) continue;
    const std::string original = copy->source.buffer;
    const std::string duplicate = copy->target.buffer;
    context.note(block[i].location, "`", duplicate, "` is `", original, "`, with no copy");
    for (const size_t reader : readers) rename_buffer(block[reader], duplicate, original);
    block.erase(block.begin() + static_cast<ptrdiff_t>(i));
    kernel.remove_buffer(duplicate);
  }
}

}  // namespace

void merge_tiles(Kernel& kernel, Context& context) { merge_in(kernel.body, kernel, context); }

}  // namespace tlt::cpu
