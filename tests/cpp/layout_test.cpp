// Each operation of the layout algebra, against enumeration.
#include "layout/layout.h"

#include <functional>
#include <map>
#include <random>
#include <set>

#include "check.h"
#include "layout/standard.h"

namespace tlt {
namespace {

using Element = std::vector<int64_t>;

void for_each_element(const Layout& layout, const std::function<void(const Element&)>& visit) {
  for (int64_t i = 0; i < layout.extent(0); ++i) {
    for (int64_t j = 0; j < layout.extent(1); ++j) visit({i, j});
  }
}

/// Two dimensions with digits in a random order. Some lanes and warps are left as replicas.
Layout random_fragment(std::mt19937& random) {
  std::vector<Digits> dimensions(2);
  for (const Axis axis : {Axis::Register, Axis::Lane, Axis::Warp}) {
    int64_t stride = 1;
    for (int count = 0; count < 2; ++count) {
      const int64_t extent =
          axis == Axis::Lane || count == 0 ? 2 << random() % 2 : 1 + random() % 3;
      Digits& digits = dimensions[random() % 2];
      const auto at = digits.begin() + static_cast<ptrdiff_t>(random() % (digits.size() + 1));
      if (axis == Axis::Register || random() % 4 != 0) digits.insert(at, {axis, extent, stride});
      stride *= extent;
    }
  }
  return Layout(dimensions);
}

void for_random_fragments(const std::function<void(const Layout&)>& visit) {
  std::mt19937 random(1);
  for (int i = 0; i < 200; ++i) visit(random_fragment(random));
}

std::set<Element> held_by(const Layout& layout, int64_t lane, int64_t warp) {
  std::set<Element> elements;
  for (int64_t r = 0; r < layout.size(Axis::Register); ++r)
    elements.insert(layout.index_at({{r, lane, warp, 0}}));
  return elements;
}

TEST(the_example_in_the_header) {
  const Layout layout({{{Axis::Lane, 4, 2}}, {{Axis::Register, 2, 1}, {Axis::Lane, 2, 1}}});
  CHECK_EQUAL(to_text(layout), "{(lane 4 @2); (reg 2 @1) (lane 2 @1)}");
  CHECK(layout.place_of({2, 3}) == Place{{1, 5, 0, 0}});
}

TEST(place_and_index_are_inverses) {
  for_random_fragments([](const Layout& layout) {
    for_each_element(layout, [&](const Element& element) {
      CHECK_EQUAL(layout.index_at(layout.place_of(element)), element);
    });
  });
}

TEST(a_projection_holds_each_threads_rows) {
  for_random_fragments([](const Layout& layout) {
    const Layout rows = layout.select({0});
    for (int64_t thread = 0; thread < int64_t{16} * 12; thread += 7) {
      std::set<Element> expected;
      for (const Element& element : held_by(layout, thread % 16, thread / 16))
        expected.insert({element[0]});
      CHECK(held_by(rows, thread % 16, thread / 16) == expected);
      CHECK_EQUAL(rows.size(Axis::Register), static_cast<int64_t>(expected.size()));
    }
  });
}

TEST(a_transpose_keeps_every_place) {
  for_random_fragments([](const Layout& layout) {
    const Layout transposed = layout.select({1, 0});
    for_each_element(layout, [&](const Element& at) {
      CHECK(transposed.place_of({at[1], at[0]}) == layout.place_of(at));
    });
  });
}

TEST(a_vector_takes_consecutive_registers_of_the_same_thread) {
  for_random_fragments([](const Layout& layout) {
    if (layout.run(0, Axis::Register) % 2 != 0) return;
    const Layout paired = layout.with_vector(0, 2);
    CHECK(paired.same_threads(layout));
    for_each_element(layout, [&](const Element& at) {
      Place expected = layout.place_of(at);
      expected[Axis::Register] =
          paired.place_of({at[0] / 2 * 2, at[1]})[Axis::Register] + at[0] % 2;
      CHECK(paired.place_of(at) == expected);
    });
  });
}

TEST(same_threads_means_the_same_elements_in_each) {
  std::mt19937 random(2);
  for_random_fragments([&](const Layout& layout) {
    std::vector<Digits> dimensions{layout.digits(0), layout.digits(1)};
    if (dimensions[0].size() < 2) return;
    const size_t at = random() % (dimensions[0].size() - 1);
    std::swap(dimensions[0][at], dimensions[0][at + 1]);
    const Layout other(dimensions);
    bool same = true;
    for (int64_t thread = 0; thread < int64_t{16} * 12; ++thread) {
      same = same &&
             held_by(layout, thread % 16, thread / 16) == held_by(other, thread % 16, thread / 16);
    }
    CHECK_EQUAL(layout.same_threads(other), same);
  });
}

TEST(truncating_and_inserting_digits) {
  const Digits lanes{{Axis::Lane, 16, 1}};
  const Layout woven({insert_digit(lanes, 4, {Axis::Register, 2, 1})});
  CHECK_EQUAL(to_text(woven), "{(lane 4 @1) (reg 2 @1) (lane 4 @4)}");
  for (int64_t i = 0; i < 16; ++i)
    CHECK(woven.truncate(0, 16).place_of({i}) == woven.place_of({i}));
}

TEST(the_first_replicas_of_a_coalesced_layout_hold_each_element_once) {
  for (const Element& shape : {Element{64, 64}, {3, 229}, {257, 5}, {1, 1}, {48, 96}, {16, 192}}) {
    for (const int64_t warps : {1, 3, 4, 12}) {
      for (const Run across : {Run{}, Run{0, 4}}) {
        const Layout layout = coalesced_layout(shape, 32, warps, {1, 8}, across);
        const auto is_first = [&](Axis axis, int64_t position, int64_t size) {
          bool first = true;
          for (const Digit& digit : replica_digits(layout, axis, size))
            first &= position / digit.stride % digit.extent == 0;
          return first;
        };
        std::map<Element, int> holders;
        for (int64_t thread = 0; thread < 32 * warps; ++thread) {
          if (!is_first(Axis::Lane, thread % 32, 32) || !is_first(Axis::Warp, thread / 32, warps))
            continue;
          for (const Element& element : held_by(layout, thread % 32, thread / 32))
            ++holders[element];
        }
        CHECK(layout.extent(0) >= shape[0] && layout.extent(1) >= shape[1]);
        for_each_element(layout, [&](const Element& element) { CHECK_EQUAL(holders[element], 1); });
      }
    }
  }
}

TEST(panels_follow_the_hardware_swizzle) {
  for (const int64_t width : {32, 64, 128}) {
    const Layout layout = panel_layout({24, 192}, 1, width, 2);
    CHECK_EQUAL(panel_of(layout).width, width / 2);
    for_each_element(layout, [&](const Element& at) {
      const int64_t plain = at[1] * 2 / width * 24 * width + at[0] * width + at[1] * 2 % width;
      const int64_t expected = plain ^ ((plain >> 7 & (width / 16 - 1)) << 4);
      CHECK_EQUAL(layout.place_of(at)[Axis::Offset] * 2, expected);
      CHECK_EQUAL(layout.index_at(layout.place_of(at)), at);
    });
  }
}

}  // namespace
}  // namespace tlt
