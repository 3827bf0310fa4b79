#include "jit/append_call.h"

#include "support/embedded.h"

namespace tlt::jit {

void append_to_cache(const AttentionOperands& step, const TensorArgument& k,
                     const TensorArgument& v, const std::optional<Rotation>& rotation,
                     Executor& executor) {
  static const Program program{"append_to_cache", embedded_program("append_to_cache.tile")};
  const CacheUse cache = step.cache.value_or(CacheUse{});
  const Rotation turn = rotation.value_or(Rotation{});
  Call call(program);
  for (const TensorArgument& tensor :
       {k, v, step.k, step.v, or_empty(cache.lengths), or_empty(cache.items), or_empty(step.pages),
        step.q, turn.turned_q, turn.cosines, turn.sines})
    call.add_tensor(tensor, {});
  call.add_scalar({.integer = turn.queries_advance ? 1 : 0});
  call.bind("dtype", k.dtype);
  call.bind("head_size", k.sizes[3]);
  call.bind("value_size", v.sizes[3]);
  call.bind("page_size", step.pages ? step.k.sizes[2] : 1);
  call.bind("angle_dtype", turn.cosines.dtype);
  call.bind("pairs", turn.cosines.sizes[1]);
  call.bind("interleaved", turn.interleaved);
  executor.launch(call);
}

}  // namespace tlt::jit
