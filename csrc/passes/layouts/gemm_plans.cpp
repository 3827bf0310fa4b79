#include "passes/layouts/gemm_plans.h"

#include <algorithm>

#include "layout/standard.h"
#include "support/error.h"

namespace tlt {
namespace {

constexpr int kWarpgroup = 4;

/// Whether part of a tile starts where a descriptor can: on a whole pattern of the swizzle, or
/// along k on any 32 bytes of one.
bool is_box_of_panels(const Region& part, const Buffer& tile, int k_dimension) {
  const int element = size_in_bytes(tile.dtype());
  if (tile.rank() != 2 || part.shape().size() != 2 || !tile.layout ||
      !lies_in_panels(*tile.layout, tile.shape(), element))
    return false;
  const Run panel = panel_of(*tile.layout);
  return std::ranges::all_of(std::array{0, 1}, [&](int i) {
    const int64_t unit = i != panel.dimension ? 8 : i == k_dimension ? 32 / element : panel.width;
    const Expr& start = part.ranges[i].start;
    return (i != panel.dimension || start.constant()) && start.is_multiple_of(unit);
  });
}

/// Whether wgmma can read a shared operand, of which each warpgroup takes `share` rows or columns.
bool fits_panels(const Kernel& kernel, const Region& operand, int k_dimension, int64_t share) {
  const Buffer& tile = kernel.buffer(operand.buffer);
  if (tile.space != Space::Shared ||
      (operand != tile.whole() && !is_box_of_panels(operand, tile, k_dimension)))
    return false;
  const bool transposes = is_half(tile.dtype());
  // Its layout is chosen later, so assume the worst: transposed, in the narrowest panels.
  if (!tile.layout) return transposes && share % 16 == 0;
  if (!lies_in_panels(*tile.layout, tile.shape(), size_in_bytes(tile.dtype()))) return false;
  const Run panel = panel_of(*tile.layout);
  return panel.dimension == k_dimension ||
         (transposes && (share % panel.width == 0 || panel.width % share == 0));
}

bool suits_warpgroups(const Gemm& gemm, const Gemm::Plan& plan, const Kernel& kernel, int warps) {
  const int64_t columns = gemm.n() / plan.warps_n;
  const bool a_fits = kernel.space(gemm.a) == Space::Fragment
                          ? (!gemm.transpose_a || gemm.transpose_c) && is_half(kernel.dtype(gemm.a))
                          : fits_panels(kernel, gemm.a, gemm.k_of_a(), 64);
  return is_narrow_float(kernel.dtype(gemm.a)) && plan.warps_m % kWarpgroup == 0 &&
         plan.warps_m * plan.warps_n == warps && columns <= 256 && a_fits &&
         fits_panels(kernel, gemm.b, gemm.k_of_b(), columns);
}

/// Extends an instruction's layout, handing out registers in the order of the calls.
class Tiler {
 public:
  explicit Tiler(const Layout& instruction)
      : dimensions_{instruction.digits(0), instruction.digits(1)},
        registers_(instruction.size(Axis::Register)) {}

  /// Interleaves `count` instructions, `weight` indices at a time.
  Tiler& interleave(int dimension, int64_t weight, int64_t count) {
    dimensions_[dimension] = insert_digit(dimensions_[dimension], weight, next_registers(count));
    return *this;
  }
  Tiler& repeat(int dimension, int64_t count) {
    dimensions_[dimension].push_back(next_registers(count));
    return *this;
  }
  Tiler& spread(int dimension, int64_t warps, int64_t stride) {
    dimensions_[dimension].push_back({Axis::Warp, warps, stride});
    return *this;
  }
  [[nodiscard]] Layout layout(bool transposed) const {
    return Layout(dimensions_).select(transposed ? std::vector{1, 0} : std::vector{0, 1});
  }

 private:
  Digit next_registers(int64_t count) {
    const Digit digit{Axis::Register, count, registers_};
    registers_ *= count;
    return digit;
  }

  std::vector<Digits> dimensions_;
  int64_t registers_;
};

}  // namespace

const MatrixInstruction& instruction_of(const Gemm::Plan& plan, const Target& target) {
  const auto row =
      std::ranges::find(target.matrix_instructions, plan.instruction, &MatrixInstruction::name);
  require(row != target.matrix_instructions.end(), target.name, " has no instruction named ",
          plan.instruction);
  return *row;
}

bool repeats_operands(DType operands, const Target& target) {
  const MatrixInstruction* row = target.instruction_for(operands);
  return row != nullptr && !replica_digits(row->a, Axis::Lane, target.lanes).empty();
}

bool turns_held_operand(const Gemm& gemm, const Kernel& kernel, const Target& target) {
  return target.warpgroup_gemm && gemm.split == Gemm::Split::Columns &&
         kernel.space(gemm.a) == Space::Shared && kernel.space(gemm.b) == Space::Fragment;
}

std::string matrix_objection(const Gemm& gemm, const Kernel& kernel, const Target& target) {
  const DType dtype = kernel.dtype(gemm.a);
  std::vector<int64_t> smallest;
  for (const MatrixInstruction& row : target.matrix_instructions) {
    const std::vector shape{row.m(), row.n(), row.k()};
    if (std::ranges::count(row.inputs, dtype) > 0 && (smallest.empty() || shape < smallest))
      smallest = shape;
  }
  if (smallest.empty()) return cat(target.name, " has none for ", dtype);
  if (!gemm_plans(gemm, kernel, target).empty() ||
      (turns_held_operand(gemm, kernel, target) &&
       !gemm_plans(gemm.turned(), kernel, target).empty()))
    return "";
  return cat("m, n and k are ", shape_text({gemm.m(), gemm.n(), gemm.k()}),
             "; pad them to multiples of ", shape_text(smallest));
}

std::vector<Gemm::Plan> gemm_plans(const Gemm& gemm, const Kernel& kernel, const Target& target) {
  const DType dtype = kernel.dtype(gemm.a);
  const int warps = kernel.thread_count() / target.lanes;
  std::vector<Gemm::Plan> plans;
  for (const MatrixInstruction& row : target.matrix_instructions) {
    if (std::ranges::count(row.inputs, dtype) == 0) continue;
    for (int warps_m = 1; warps_m <= warps && gemm.k() % row.k() == 0; ++warps_m) {
      for (int warps_n = 1; warps_m * warps_n <= warps; ++warps_n) {
        if (gemm.m() % (row.m() * warps_m) != 0 || gemm.n() % (row.n() * warps_n) != 0) continue;
        Gemm::Plan& plan = plans.emplace_back(Gemm::Plan{row.name, warps_m, warps_n});
        plan.asynchronous = target.warpgroup_gemm && suits_warpgroups(gemm, plan, kernel, warps);
      }
    }
  }
  return plans;
}

Layout as_issued(const Layout& operand, const MatrixInstruction& row) {
  if (!row.doubles_operands) return operand;
  const Digit half = row.a.digits(1).back();
  const int64_t own = row.a.size(Axis::Register);
  std::vector<Digits> dimensions;
  for (int i = 0; i < operand.rank(); ++i) {
    for (Digit& digit : dimensions.emplace_back(operand.digits(i))) {
      if (digit.axis == Axis::Register && digit.stride >= own) digit.stride *= half.extent;
      if (digit == half) digit = {Axis::Register, half.extent, own};
    }
  }
  return Layout(std::move(dimensions));
}

GemmLayouts gemm_layouts(const Gemm& gemm, const Gemm::Plan& plan, const Target& target) {
  const MatrixInstruction& row = instruction_of(plan, target);
  const int64_t m_tiles = gemm.m() / plan.warps_m / row.m();
  const int64_t n_tiles = gemm.n() / plan.warps_n / row.n();
  const int64_t k_tiles = gemm.k() / row.k();

  // A lane gets the columns of c that it would need as k of a, so c can feed the next gemm with no
  // shuffle. That permutes b's columns, which ldmatrix and wgmma cannot do.
  const int64_t k_run = row.a.run(1, Axis::Register);
  const int64_t n_run = row.c.run(1, Axis::Register);
  const int64_t k_packing = k_tiles % row.packing == 0 ? row.packing : 1;
  const int64_t n_wanted =
      n_run == 1 || target.matrix_loads ? 1 : std::max<int64_t>(1, k_run * row.packing / n_run);
  const int64_t n_packing = n_tiles % n_wanted == 0 ? n_wanted : 1;
  // Two neighbouring rows in a lane let a transposed 16-bit result be stored 32 bits at a time.
  const int64_t m_packing = row.swapped && row.m() == 16 && m_tiles % 2 == 0 ? 2 : 1;

  const auto along_k = [&](const Layout& operand) {
    return Tiler(operand).interleave(1, k_run, k_packing).repeat(1, k_tiles / k_packing);
  };
  const auto along_m = [&](Tiler tiler) {
    return tiler.interleave(0, 1, m_packing)
        .spread(0, plan.warps_m, 1)
        .repeat(0, m_tiles / m_packing);
  };
  const auto along_n = [&](Tiler tiler, int dimension) {
    return tiler.interleave(dimension, n_run, n_packing)
        .repeat(dimension, n_tiles / n_packing)
        .spread(dimension, plan.warps_n, plan.warps_m);
  };
  return {.a = along_m(along_k(row.a)).layout(gemm.transpose_a),
          .b = along_n(along_k(row.b), 0).layout(!gemm.transpose_b),
          .c = along_m(along_n(Tiler(row.c), 1)).layout(gemm.transpose_c),
          .k_step = row.k() * k_packing};
}

}  // namespace tlt
