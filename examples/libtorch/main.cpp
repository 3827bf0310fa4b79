// Calls both operators, and a model that AOTInductor compiled, with no Python in the process.
//
//   tilelang_from_cpp libtilelang_ops.so [cpu | cuda] [model.pt2]
#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/ops/linspace.h>
#include <ATen/ops/matmul.h>
#include <ATen/ops/randn.h>
#include <ATen/ops/randn_like.h>
#include <ATen/ops/scaled_dot_product_attention.h>
#include <dlfcn.h>
#include <torch/csrc/inductor/aoti_package/model_package_loader.h>

#include <iostream>
#include <span>
#include <stdexcept>

namespace {

/// Our schemas grow at their ends. Unlike a typed call, this one survives that.
at::Tensor call(const char* name, torch::jit::Stack arguments) {
  const c10::OperatorHandle handle = c10::Dispatcher::singleton().findSchemaOrThrow(name, "");
  for (const c10::Argument& omitted :
       std::span(handle.schema().arguments()).subspan(arguments.size())) {
    arguments.push_back(omitted.default_value().value_or(c10::IValue()));
  }
  handle.callBoxed(arguments);
  return arguments.front().toTensor();
}

void compare(const char* name, const at::Tensor& ours, const at::Tensor& pytorchs) {
  std::cout << name << " differs from PyTorch by " << ours.sub(pytorchs).abs().max().item() << '\n';
}

void run(std::span<char*> words) {
  // Loading the library registers the operators. It compiles each kernel at its first call.
  if (dlopen(words[0], RTLD_NOW) == nullptr) throw std::runtime_error(dlerror());
  const at::Device device(words.size() > 1 ? words[1] : "cpu");

  const at::Tensor q = at::randn({1, 4, 100, 64}, device);
  const at::Tensor k = at::randn_like(q);
  const at::Tensor v = at::randn_like(q);
  compare("flash_attn", call("tilelang::flash_attn", {q, k, v, c10::IValue(), 0.0, true}),
          at::scaled_dot_product_attention(q, k, v, std::nullopt, 0.0, true));

  const at::Tensor x = at::randn({100, 64}, device);
  const at::Tensor weight = at::randn({128, 64}, device);
  compare("gemm", call("tilelang::gemm", {x, weight.t()}), at::matmul(x, weight.t()));

  if (words.size() > 2) {
    torch::inductor::AOTIModelPackageLoader model(words[2]);
    const at::Tensor input = at::linspace(-1, 1, 6400, device).view({1, 100, 64});
    std::cout << "The model's result has norm " << model.run({input}).front().norm().item() << '\n';
  }
}

}  // namespace

int main(int count, char** words) {
  try {
    if (count < 2) throw std::runtime_error("Give the path of libtilelang_ops.so.");
    run(std::span(words, count).subspan(1));
    return 0;
  } catch (const std::exception& error) {
    std::cerr << error.what() << '\n';
    return 1;
  }
}
