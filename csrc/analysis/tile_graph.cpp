#include "analysis/tile_graph.h"

#include <algorithm>
#include <map>
#include <set>

#include "analysis/effects.h"
#include "ir/printer.h"
#include "support/text.h"

namespace tlt {
namespace {

constexpr size_t kLongestLabel = 72;

std::string escaped(std::string_view text) {
  std::string result;
  for (const char letter : text.substr(0, kLongestLabel)) {
    if (letter == '"' || letter == '\\') result += '\\';
    result += letter;
  }
  return text.size() > kLongestLabel ? result + "..." : result;
}

bool is_box(const Stmt& stmt) { return stmt.as<For>() != nullptr || stmt.as<If>() != nullptr; }

class Graph {
 public:
  explicit Graph(const Kernel& kernel) : kernel_(kernel) {}

  std::string text() {
    text_ = cat("digraph \"", kernel_.name, "\" {\n  node [shape=box, fontname=monospace];\n");
    const Effects effects = effects_of(kernel_.body);
    for (const Buffer& tensor : kernel_.signature->tensors) {
      if (effects.touches(tensor.name)) text_ += cat("  \"", tensor.name, "\" [shape=cylinder];\n");
    }
    draw_nodes(kernel_.body, "  ");
    Writers writers;
    draw_edges(kernel_.body, writers);
    return text_ + "}\n";
  }

 private:
  /// For each tile, the operations whose values it may hold.
  using Writers = std::map<std::string, std::set<int>>;

  [[nodiscard]] std::string label(const Stmt& stmt) const {
    std::string lines = escaped(headline(kernel_, stmt));
    if (const auto* loop = stmt.as<Parallel>()) {
      walk(loop->body, [&](const Stmt& inner) {
        if (inner.as<Store>() != nullptr) lines += "\\n" + escaped(headline(kernel_, inner));
      });
    }
    return cat("label=\"", lines, "\\nline ", stmt.location.line, "\"");
  }

  void draw_nodes(const Block& block, const std::string& indent) {
    for (const Stmt& stmt : block) {
      if (is_box(stmt)) {
        text_ +=
            cat(indent, "subgraph cluster_", boxes_++, " {\n", indent, "  ", label(stmt), ";\n");
        for (const Block* inner : blocks_of(stmt)) draw_nodes(*inner, indent + "  ");
        text_ += indent + "}\n";
      } else if (!effects_of(stmt).writes.empty()) {
        const int number = static_cast<int>(nodes_.size());
        nodes_[&stmt] = number;
        text_ += cat(indent, number, " [", label(stmt), "];\n");
      }
    }
  }

  void draw_edges(const Block& block, Writers& writers) {
    for (const Stmt& stmt : block) {
      if (nodes_.contains(&stmt)) connect(stmt, writers);
      if (stmt.as<For>() != nullptr) {
        // The second pass finds what one iteration leaves for the next.
        for (int pass = 0; pass < 2; ++pass) draw_edges(stmt.as<For>()->body, writers);
      } else if (const auto* branch = stmt.as<If>()) {
        Writers otherwise = writers;
        draw_edges(branch->then, writers);
        draw_edges(branch->otherwise, otherwise);
        for (auto& [tile, nodes] : otherwise) writers[tile].merge(nodes);
      }
    }
  }

  void connect(const Stmt& stmt, Writers& writers) {
    const int node = nodes_.at(&stmt);
    const Effects effects = effects_of(stmt);
    for (const std::string& name : effects.reads) {
      if (is_global(name)) draw_edge(cat("\"", name, "\" -> ", node));
      for (const int writer : writers[name]) {
        draw_edge(cat(writer, " -> ", node, " [label=\"", name, "\"",
                      writer >= node ? ", style=dashed]" : "]"));
      }
    }
    for (const std::string& name : effects.writes) {
      if (is_global(name)) {
        draw_edge(cat(node, " -> \"", name, "\""));
        continue;
      }
      if (!uses_a_slice(stmt, name)) writers[name].clear();
      writers[name].insert(node);
    }
  }

  [[nodiscard]] bool is_global(const std::string& name) const {
    return kernel_.buffer(name).space == Space::Global;
  }

  [[nodiscard]] bool uses_a_slice(const Stmt& stmt, const std::string& name) const {
    return std::ranges::any_of(regions_of(stmt), [&](const Region* region) {
      return region->buffer == name && *region != kernel_.buffer(name).whole();
    });
  }

  void draw_edge(const std::string& edge) {
    if (edges_.insert(edge).second) text_ += cat("  ", edge, ";\n");
  }

  const Kernel& kernel_;
  std::map<const Stmt*, int> nodes_;
  std::set<std::string> edges_;
  int boxes_ = 0;
  std::string text_;
};

}  // namespace

std::string tile_graph(const Kernel& kernel) { return Graph(kernel).text(); }

}  // namespace tlt
