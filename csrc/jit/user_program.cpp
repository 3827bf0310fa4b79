#include "jit/user_program.h"

#include <algorithm>
#include <bit>
#include <charconv>
#include <utility>

#include "analysis/effects.h"
#include "analysis/in_place.h"
#include "emit/parameters.h"
#include "ir/addressed.h"
#include "ir/parser.h"
#include "ir/printer.h"
#include "ir/verifier.h"
#include "jit/configurations.h"
#include "jit/once_map.h"
#include "jit/tensor_class.h"
#include "passes/meaning/bind.h"
#include "support/error.h"

namespace tlt::jit {
namespace {

int64_t count_mentions(const Signature& signature, const std::string& symbol) {
  const auto mentions = [&](const Expr& expr) { return names_in(expr).contains(symbol); };
  int64_t count = 0;
  for (const Buffer& tensor : signature.tensors) {
    count += std::ranges::count_if(tensor.sizes, mentions) +
             std::ranges::count_if(tensor.strides, mentions);
  }
  return count;
}

/// A symbol that is both a size and a stride is read from the size, since PyTorch leaves any
/// stride on a dimension of size 1.
Signature preferring_sizes(Signature signature) {
  std::erase_if(signature.tensors, is_addressed);
  Exprs sizes;
  for (const Buffer& tensor : signature.tensors)
    sizes.insert(sizes.end(), tensor.sizes.begin(), tensor.sizes.end());
  for (Buffer& tensor : signature.tensors) {
    for (Expr& stride : tensor.strides) {
      if (std::ranges::count(sizes, stride) > 0) stride = 0;
    }
  }
  return signature;
}

UserProgram::Tensor describe(const Buffer& tensor, const Signature& signature, bool written) {
  require(tensor.rank() <= kMaxRank, signature.name, ": ", tensor.name, " has ", tensor.rank(),
          " dimensions; the limit is ", kMaxRank, ". Merge some of them.");
  const Signature sources = preferring_sizes(signature);
  UserProgram::Tensor declared{.name = tensor.name,
                               .dtype = tensor.dtype(),
                               .written = written,
                               .shape_text = tuple_text(tensor.sizes)};
  for (int i = 0; i < tensor.rank(); ++i) {
    const Expr& stride = tensor.strides[i];
    const bool is_named = stride->op == Op::Variable;
    declared.dimensions.push_back({formula_of(tensor.sizes[i], sources),
                                   formula_of(stride, sources), is_named,
                                   is_named && count_mentions(signature, stride->name) == 1});
  }
  return declared;
}

/// `classify` may change the stride of a dimension of size 1. That must not reach a symbol which
/// other dimensions share.
TensorClass classify_as(const UserProgram::Tensor& declared, TensorArgument& tensor) {
  TensorArgument rewritten = tensor;
  const TensorClass found = classify(rewritten);
  for (int i = 0; i < tensor.rank; ++i) {
    const auto& dimension = declared.dimensions[i];
    const bool is_shared = dimension.has_named_stride && !dimension.has_own_stride;
    if (is_shared && rewritten.strides[i] != tensor.strides[i]) return {};
  }
  tensor = rewritten;
  return found;
}

std::string percent_decoded(std::string_view text) {
  std::string decoded;
  for (size_t i = 0; i < text.size(); ++i) {
    auto byte = static_cast<unsigned char>(text[i]);
    if (byte == '%') {
      const std::string digits(text.substr(i + 1, 2));
      const char* first = digits.c_str();
      require(std::from_chars(first, first + digits.size(), byte, 16).ptr - first == 2,
              "the text of a tile program is damaged. Export the model again.");
      i += 2;
    }
    decoded += static_cast<char>(byte);
  }
  return decoded;
}

}  // namespace

UserProgram::UserProgram(std::string ir) : ir_(std::move(ir)) {
  const tlt::Program bound = bind(parse_program(ir_), {});
  const Signature& signature = *bound.signature;
  name_ = signature.name;
  program_ = {name_, ir_};
  Names written;
  for (const Kernel& kernel : bound.kernels) {
    verify(kernel, Level::Tile);
    written.merge(effects_of(kernel.body).writes);
  }
  for (const Buffer& tensor : signature.tensors) {
    Tensor declared = describe(tensor, signature, written.contains(tensor.name));
    if (is_addressed(tensor)) {
      addressed_.emplace_back(std::move(declared), tensor.offset);
    } else {
      require(addressed_.empty(), name_, ": tensors with an offset must come last");
      tensors_.push_back(std::move(declared));
    }
  }
  for (const Symbol& symbol : signature.symbols) {
    if (symbol.kind == Symbol::Kind::Scalar) scalars_.push_back({symbol.name, symbol.type});
  }
  require(signature.tensors.size() <= kMaxTensors && scalars_.size() <= kMaxScalars, name_, " has ",
          signature.tensors.size(), " tensors and ", scalars_.size(), " scalars; the limits are ",
          kMaxTensors, " and ", kMaxScalars, ". Pack some into one tensor.");
  for (Tensor& input : tensors_) {
    if (input.written) continue;
    const Names earlier = written_before(bound, input.name);
    for (size_t i = 0; i < tensors_.size(); ++i) {
      input.written_earlier[i] = earlier.contains(tensors_[i].name);
      input.accessed_alike[i] =
          tensors_[i].written && are_accessed_alike(bound, input.name, tensors_[i].name);
    }
  }
}

Call UserProgram::call(std::span<TensorArgument> tensors, std::span<const int64_t> integers,
                       std::span<const double> reals) const {
  invariant(tensors.size() == tensors_.size(), name_, " got ", tensors.size(), " tensors");
  Call call(program_);
  add_scalars(call, integers, reals);
  const Arguments arguments{tensors, call.arguments(1).scalars};
  for (size_t i = 0; i < tensors.size(); ++i) check_shape(tensors_[i], tensors[i], arguments);
  for (size_t i = 0; i < tensors.size(); ++i) settle_strides(tensors_[i], tensors[i], arguments);
  std::array<TensorClass, kMaxTensors> classes;
  std::bitset<kMaxTensors> written;
  for (size_t i = 0; i < tensors.size(); ++i) {
    classes[i] = classify_as(tensors_[i], tensors[i]);
    written[i] = tensors_[i].written;
  }
  note_overlaps(tensors, written, classes);
  for (size_t i = 0; i < tensors.size(); ++i) call.add_tensor({tensors[i], classes[i]});
  add_addressed(call, arguments);
  const Trial* trial = current_trial();
  Options options = trial != nullptr ? trial->options : Options{};
  options.adapts = trial == nullptr || trial->adapts;
  call.bind(options);
  return call;
}

bool UserProgram::needs_copy_of(size_t index, std::span<const TensorArgument> tensors) const {
  const Tensor& input = tensors_[index];
  bool is_needed = false;
  for (size_t i = 0; i < tensors.size() && !input.written; ++i) {
    if (!tensors_[i].written || !may_share_bytes(tensors[index], tensors[i])) continue;
    if (input.written_earlier[i]) return false;
    is_needed = is_needed || !input.accessed_alike[i] || !are_same_view(tensors[index], tensors[i]);
  }
  return is_needed;
}

void UserProgram::add_scalars(Call& call, std::span<const int64_t> integers,
                              std::span<const double> reals) const {
  const auto take = [&](auto& values) {
    require(!values.empty(), name_, " got too few scalars");
    const auto value = values.front();
    values = values.subspan(1);
    return value;
  };
  for (const auto& [name, dtype] : scalars_) {
    if (is_float(dtype)) {
      call.add_scalar({.real = take(reals)});
      continue;
    }
    const int64_t value = take(integers);
    require(fits(value, dtype), name_, ": ", name, " is ", value, ", which is no ", dtype,
            ". Annotate it with a wider type.");
    call.add_scalar({.integer = value});
  }
}

/// They may overlap one another, but no tensor that the call passes.
void UserProgram::add_addressed(Call& call, const Arguments& arguments) const {
  const auto is_written = [](const auto& each) { return each.first.written; };
  const bool may_conflict = addressed_.size() > 1 && std::ranges::any_of(addressed_, is_written);
  for (const auto& [declared, origin] : addressed_) {
    TensorArgument tensor{.data = std::bit_cast<void*>(origin), .dtype = declared.dtype};
    for (const Tensor::Dimension& dimension : declared.dimensions) {
      const int64_t size = tensor.sizes.at(tensor.rank) = dimension.size.evaluate(arguments);
      const int64_t stride = tensor.strides.at(tensor.rank++) =
          dimension.stride.evaluate(arguments);
      require(size >= 0 && size <= kMaxSize && stride >= 0, name_, ": T.make_tensor got the size ",
              size, " and the stride ", stride, ". Give sizes from 0 to ", kMaxSize,
              ", and no negative stride.");
    }
    TensorClass known = classify_as(declared, tensor);
    if (may_conflict) {
      known.memory = static_cast<int8_t>(tensors_.size() + 1);
      known.view = static_cast<int8_t>(call.key().tensor_count);
    }
    call.add_tensor({tensor, known});
  }
}

void UserProgram::check_shape(const Tensor& declared, const TensorArgument& tensor,
                              const Arguments& arguments) const {
  const auto refuse = [&](const auto&... remedy) {
    fail(name_, ": ", declared.name, " has shape ", tuple_text(tensor.used_sizes()),
         ", but is declared as ", declared.shape_text, ". Give ", remedy...);
  };
  if (std::cmp_not_equal(tensor.rank, declared.dimensions.size()))
    refuse("it ", declared.dimensions.size(), " dimensions.");
  for (int i = 0; i < tensor.rank; ++i) {
    const int64_t size = declared.dimensions[i].size.evaluate(arguments);
    if (size != tensor.sizes[i]) refuse("dimension ", i, " the size ", size, ".");
  }
}

/// A stride that nothing steps over takes its declared value, and any other must have it.
void UserProgram::settle_strides(const Tensor& declared, TensorArgument& tensor,
                                 const Arguments& arguments) const {
  for (int i = 0; i < tensor.rank; ++i) {
    const int64_t stride = declared.dimensions[i].stride.evaluate(arguments);
    if (stride != tensor.strides[i] && tensor.sizes[i] > 1 && !tensor.is_empty()) {
      fail(name_, ": ", declared.name, " has strides ", tuple_text(tensor.used_strides()),
           ", but dimension ", i, " is declared with the stride ", stride, ". Pass ", declared.name,
           ".contiguous() for a T.Tensor, or declare its strides with T.StridedTensor.");
    }
    tensor.strides[i] = stride;
  }
}

const UserProgram& program_to_launch(const std::string& encoded_ir) {
  static auto& programs = *new OnceMap<std::string, std::unique_ptr<UserProgram>>;
  return *programs.get(encoded_ir,
                       [&] { return std::make_unique<UserProgram>(percent_decoded(encoded_ir)); });
}

}  // namespace tlt::jit
