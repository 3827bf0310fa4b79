#include "ops/tensors.h"

#include <algorithm>
#include <cctype>
#include <cstring>

#include "jit/call.h"
#include "jit/configurations.h"
#include "jit/warming.h"
#include "ops/out_of_memory.h"

namespace tlt::ops {
namespace {

using torch::headeronly::ScalarType;

int32_t torch_dtype(DType type) {
  // In the order of DType.
  static constexpr std::array kCodes{aoti_torch_dtype_bool,
                                     aoti_torch_dtype_int8,
                                     aoti_torch_dtype_uint8,
                                     aoti_torch_dtype_int16,
                                     aoti_torch_dtype_uint16,
                                     aoti_torch_dtype_int32,
                                     aoti_torch_dtype_uint32,
                                     aoti_torch_dtype_int64,
                                     aoti_torch_dtype_uint64,
                                     aoti_torch_dtype_float8_e4m3fn,
                                     aoti_torch_dtype_float8_e4m3fnuz,
                                     aoti_torch_dtype_float16,
                                     aoti_torch_dtype_bfloat16,
                                     aoti_torch_dtype_float32};
  return kCodes.at(static_cast<size_t>(type))();
}

/// Python's name for any of PyTorch's types. `code` is its number.
std::string python_name(ScalarType type, int32_t code) {
  for (int ours = 0; ours <= static_cast<int>(DType::Float32); ++ours) {
    if (code == torch_dtype(static_cast<DType>(ours))) return to_text(static_cast<DType>(ours));
  }
  if (type == ScalarType::Double) return "float64";
  if (type == ScalarType::ComplexFloat) return "complex64";
  if (type == ScalarType::ComplexDouble) return "complex128";
  std::string name = toString(type);
  for (char& letter : name) letter = static_cast<char>(std::tolower(letter));
  return name;
}

DType dtype_of(const Input& input, const Tensor& tensor, DTypes dtypes) {
  int32_t code = 0;
  TORCH_ERROR_CODE_CHECK(aoti_torch_get_dtype(tensor.get(), &code));
  for (const DType type : dtypes) {
    if (code == torch_dtype(type)) return type;
  }
  std::vector<DType> others = dtypes;
  const DType last = others.back();
  std::erase(others, last);
  fail(input.operator_name, ": ", input.name, " has dtype ",
       python_name(tensor.scalar_type(), code), ". Convert it to ", join(others),
       others.empty() ? "" : " or ", last, ".");
}

/// Whether this thread only asks which kernels its calls would need.
bool takes_meta_tensors() {
  return jit::current_warming() != nullptr && !jit::current_warming()->has_bundle();
}

/// No kernel writes the results of a thread that warms, so they would show what the heap last held.
/// A trial that stops short of the launch has promised not to read them.
bool returns_unwritten_results() {
  if (jit::current_warming() == nullptr || takes_meta_tensors()) return false;
  const jit::Trial* trial = jit::current_trial();
  return trial == nullptr || trial->until == jit::Trial::Until::Launched;
}

void fill_with_nan(const Tensor& tensor, const TensorArgument& layout) {
  int64_t bytes = 0;
  TORCH_ERROR_CODE_CHECK(aoti_torch_get_storage_size(tensor.get(), &bytes));
  if (bytes > 0) std::memset(layout.data, layout.dtype == DType::Float8Z ? 0x80 : 0xff, bytes);
}

}  // namespace

std::string to_text(const Place& place) { return place.is_gpu ? cat("cuda:", place.index) : "cpu"; }

std::string to_text(const Shape& shape) { return tuple_text(shape.sizes); }

Input::Input(const char* operator_name, const char* name, const Tensor& tensor, DTypes dtypes)
    : operator_name(operator_name), name(name) {
  if (!tensor.is_cpu() && !takes_meta_tensors()) {
    require(tensor.is_cuda(), operator_name, ": ", name,
            " is neither on the CPU nor on a CUDA or ROCm GPU. Move it to one of those.");
    place = {.is_gpu = true, .index = tensor.get_device_index()};
  }
  dtype = dtype_of(*this, tensor, dtypes);

  const auto all_sizes = tensor.sizes();
  require(all_sizes.size() <= kMaxRank, operator_name, ": ", name, " has ", all_sizes.size(),
          " dimensions; the limit is ", kMaxRank, ". Flatten its leading ones.");
  rank = static_cast<int>(all_sizes.size());
  std::ranges::copy(all_sizes, sizes.begin());
  std::ranges::copy(tensor.strides(), strides.begin());
  using jit::kMaxSize;
  require_shape(std::ranges::max(sizes) <= kMaxSize, "; the limit for one dimension is ", kMaxSize,
                ". Split the call.");
  data = const_cast<void*>(tensor.const_data_ptr());
}

Input Input::sibling(const char* label, const Tensor& tensor, DTypes dtypes) const {
  const Input input(operator_name, label, tensor, dtypes);
  input.require_same_place_as(*this);
  return input;
}

void Input::require_same_place_as(const Input& other) const {
  require(place == other.place, operator_name, ": ", name, " is on ", place, ", but ", other.name,
          " is on ", other.place, ". Move them to one device.");
}

void Input::require_same_kind_as(const Input& other) const {
  require_same_place_as(other);
  require(dtype == other.dtype, operator_name, ": ", name, " has dtype ", dtype, ", but ",
          other.name, " has ", other.dtype, ". Convert them to one dtype.");
}

void set_contiguous_strides(TensorArgument& tensor) {
  int64_t stride = 1;
  for (int dimension = tensor.rank - 1; dimension >= 0; --dimension) {
    tensor.strides[dimension] = stride;
    stride *= std::max<int64_t>(tensor.sizes[dimension], 1);
  }
}

Input checked_input(const Input& first, const char* name, const Tensor& tensor, DTypes dtypes,
                    std::initializer_list<int64_t> shape, const char* dimensions) {
  const Input input = first.sibling(name, tensor, dtypes);
  const auto suits = [](int64_t size, int64_t wanted) { return wanted < 0 || size == wanted; };
  if (!std::ranges::equal(input.used_sizes(), shape, suits)) {
    const auto text = [](int64_t wanted) { return wanted < 0 ? "any" : cat(wanted); };
    fail(first.operator_name, ": ", name, " has shape ", input.shape(), ". Give it ", dimensions,
         ", which is (", join(std::span(shape), ", ", text), ") here.");
  }
  return input;
}

std::string take_string(StringHandle handle) {
  const char* characters = nullptr;
  TORCH_ERROR_CODE_CHECK(torch_string_c_str(handle, &characters));
  std::string text = characters;
  TORCH_ERROR_CODE_CHECK(torch_delete_string(handle));
  return text;
}

Tensor allocate(TensorArgument& layout, const Place& place) {
  const int32_t device_type = place.is_gpu           ? aoti_torch_device_type_cuda()
                              : takes_meta_tensors() ? aoti_torch_device_type_meta()
                                                     : aoti_torch_device_type_cpu();
  AtenTensorHandle handle = nullptr;
  const AOTITorchError status =
      aoti_torch_empty_strided(layout.rank, layout.sizes.data(), layout.strides.data(),
                               torch_dtype(layout.dtype), device_type, place.index, &handle);
  // The stable ABI logs PyTorch's own error, and passes on neither its type nor its text.
  if (status != AOTI_TORCH_SUCCESS) {
    // Libraries that retry with a smaller batch look for PyTorch's first sentence.
    throw_out_of_memory(cat(place.is_gpu ? "CUDA" : "CPU", " out of memory. There is no room on ",
                            place, " for a ", layout.dtype, " tensor of shape ",
                            Shape{layout.used_sizes()},
                            ", or the device has failed. Free some memory, or split the call."));
  }
  Tensor tensor(handle);
  layout.data = tensor.mutable_data_ptr();
  if (!place.is_gpu && returns_unwritten_results()) fill_with_nan(tensor, layout);
  return tensor;
}

}  // namespace tlt::ops
