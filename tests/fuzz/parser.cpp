// The entry point for libFuzzer. `tests/fuzz/run` builds and runs it.
#include "ir/parser.h"
#include "ir/printer.h"
#include "ir/verifier.h"
#include "passes/meaning/bind.h"
#include "support/error.h"

/// Any text is a program that prints and binds, or a UserError.
extern "C" int LLVMFuzzerTestOneInput(const char* data, size_t size) {
  using namespace tlt;
  try {
    const Program program = parse_program({data, size});
    to_text(program);
    Specialization specialization;
    for (const Symbol& symbol : program.signature->symbols) {
      if (symbol.kind == Symbol::Kind::Constant)
        specialization.constants.emplace_back(symbol.name, symbol.type == DType::Type
                                                               ? static_cast<size_t>(DType::Float16)
                                                               : size % 3);
    }
    for (const Kernel& kernel : bind(program, specialization).kernels) verify(kernel, Level::Tile);
  } catch (const UserError&) {
    return 0;
  }
  return 0;
}
