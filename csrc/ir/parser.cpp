#include "ir/parser.h"

#include <utility>

#include "ir/expr_parser.h"
#include "ir/printer.h"
#include "support/error.h"

namespace tlt {
namespace {

/// No count in a declaration or a layout is larger.
constexpr int64_t kLargestCount = int64_t{1} << 30;
constexpr size_t kLongestText = size_t{1} << 22;
constexpr size_t kMostKernels = 64;
/// Of buffers, and of the variables that are in scope together.
constexpr size_t kMostNames = 2048;

class Parser : ExprParser {
 public:
  using ExprParser::ExprParser;

  Program program(const Definitions& definitions) {
    auto signature = std::make_shared<Signature>();
    Program result{signature, {}};
    tokens.expect("program");
    signature->name = tokens.word();
    tokens.expect("{");
    while (!tokens.accept("}")) {
      if (parameter(*signature)) continue;
      if (tokens.accept("function")) {
        function(*signature, definitions);
      } else if (tokens.accept("kernel")) {
        if (result.kernels.size() == kMostKernels)
          tokens.unexpected(cat("at most ", kMostKernels, " kernels"));
        result.kernels.emplace_back(kernel(signature)).reserve_names();
      } else {
        tokens.unexpected("a declaration");
      }
    }
    if (tokens.peek().kind != Token::Kind::End) tokens.unexpected("the end");
    for (const auto& [name, text] : definitions)
      require(functions.contains(name), "`", signature->name, "` has no function `", name, "`");
    return result;
  }

 private:
  bool parameter(Signature& signature) {
    if (const auto kind = keyword<Symbol::Kind>(kSymbolKinds)) {
      signature.symbols.push_back(symbol(*kind));
      if (kind == Symbol::Kind::Scalar) scalars.insert(signature.symbols.back().name);
      return true;
    }
    if (!tokens.accept("tensor")) return false;
    signature.tensors.push_back(declare_buffer(Space::Global));
    return true;
  }

  /// Passes over a size that the program has declared already.
  bool shared_size() {
    if (tokens.peek().text != "dynamic" || !variables.contains(std::string(tokens.peek(1).text)))
      return false;
    for (int token = 0; token < 4; ++token) tokens.next();
    return true;
  }

  /// Each definition's own parameters join the program's.
  void function(Signature& signature, const Definitions& definitions) {
    const std::string name = new_name();
    std::vector<Lexer> filling;
    for (const auto& [filled, text] : definitions) {
      if (filled != name) continue;
      Lexer program = std::exchange(tokens, Lexer(text));
      while (shared_size() || parameter(signature)) {
      }
      filling.push_back(std::exchange(tokens, std::move(program)));
    }
    functions[name] = std::move(filling);
  }

  template <class Enum, class Keywords>
  std::optional<Enum> keyword(const Keywords& keywords) {
    for (size_t i = 0; i < keywords.size(); ++i) {
      if (flag(keywords[i])) return static_cast<Enum>(i);
    }
    return std::nullopt;
  }

  template <class Enum, class Keywords>
  Enum required_keyword(const Keywords& keywords) {
    const auto found = keyword<Enum>(keywords);
    if (!found) tokens.unexpected(cat("one of: ", join(keywords, " ")));
    return *found;
  }

  /// Takes a keyword, unless it starts a store to a buffer of that name.
  bool flag(std::string_view word) {
    const bool is_store = tokens.peek(1).text == "[" && buffers.contains(std::string(word));
    return !is_store && tokens.accept(word);
  }

  int count(int64_t least = 1) {
    const int64_t value = tokens.integer();
    if (value < least || value > kLargestCount) {
      tokens.unexpected(cat("a count from ", least, " to ", kLargestCount, " before it"));
    }
    return static_cast<int>(value);
  }

  std::string new_name() {
    const std::string name(tokens.peek().text);
    if (variables.contains(name) || buffers.contains(name)) tokens.unexpected("an unused name");
    if (std::max(variables.size(), buffers.size()) >= kMostNames)
      tokens.unexpected(cat("at most ", kMostNames, " names in scope"));
    return tokens.word();
  }

  Location location() {
    if (!tokens.accept("@")) return {};
    Location place{tokens.string()};
    tokens.expect(":");
    place.line = count(0);
    return place;
  }

  Symbol symbol(Symbol::Kind kind) {
    Symbol declared{kind, new_name()};
    tokens.expect(":");
    declared.type = dtype();
    if (flag("multiple")) declared.multiple = count();
    if (flag("below")) declared.below = count();
    variables[declared.name] = declared.variable();
    return declared;
  }

  Digit digit() {
    static constexpr std::array<std::string_view, 4> kAxes{"reg", "lane", "warp", "offset"};
    Digit result{required_keyword<Axis>(kAxes), count()};
    tokens.expect("@");
    result.stride = count();
    tokens.expect(")");
    return result;
  }

  std::optional<Layout> layout() {
    if (!flag("layout")) return std::nullopt;
    tokens.expect("{");
    std::vector<Digits> dimensions;
    int64_t elements = 1;
    do {
      Digits& digits = dimensions.emplace_back();
      while (tokens.accept("(")) {
        elements *= digits.emplace_back(digit()).extent;
        if (elements > kLargestCount) tokens.unexpected("a smaller layout");
      }
    } while (tokens.accept(";"));
    Swizzle swizzle;
    if (tokens.accept("swizzle")) swizzle = {count(), count(), count()};
    tokens.expect("}");
    return Layout(std::move(dimensions), swizzle);
  }

  Buffer declare_buffer(Space space) {
    Buffer declared{new_name(), space, {}, {}};
    tokens.expect(":");
    declared.element = expr(Precedence::Atom);
    if (declared.element->type != DType::Type) tokens.unexpected("a type before it");
    declared.sizes = exprs("[", "]");
    if (space == Space::Global) {
      tokens.expect("strides");
      declared.strides = exprs("[", "]");
    }
    if (flag("align")) declared.alignment = count();
    if (flag("memory")) {
      declared.memory = count();
      tokens.expect("view");
      declared.view = count(0);
    }
    declared.layout = layout();
    if (flag("ring")) declared.ring = count();
    declared.multicast = flag("multicast");
    declared.alternates = flag("alternates");
    if (flag("ahead")) declared.ahead = count();
    declared.transient = flag("transient");
    if (flag("offset")) declared.offset = count(0);
    declared.location = location();
    return buffers[declared.name] = declared;
  }

  TensorMap tensor_map() {
    TensorMap map;
    map.name = new_name();
    tokens.expect("of");
    map.tensor = buffer().name;
    tokens.expect("order");
    map.order = integers("[", "]");
    tokens.expect("box");
    map.box = integers("[", "]");
    tokens.expect("swizzle");
    map.swizzle_bytes = count(0);
    variables[map.name] = variable(map.name, DType::Handle);
    return map;
  }

  Index index() {
    Index declared{new_name(), {}};
    tokens.expect("<");
    declared.extent = expr();
    variables[declared.name] = declared.variable();
    return declared;
  }

  Kernel kernel(std::shared_ptr<const Signature> signature) {
    const auto outer = std::pair(variables, buffers);
    Kernel result;
    result.signature = std::move(signature);
    result.name = tokens.word();
    tokens.expect("grid");
    result.grid = list("[", "]", [&] { return index(); });
    tokens.expect("threads");
    result.threads = expr();
    if (flag("as")) {
      result.thread = new_name();
      variables[result.thread] = result.thread_variable();
    }
    if (flag("when")) result.condition = expr();
    if (flag("band")) result.band = {expr(), required_keyword<int>(kBands)};
    if (flag("cluster")) result.cluster = count();
    result.location = location();
    tokens.expect("{");
    static constexpr std::array<std::string_view, 4> kSpaces{"", "shared", "fragment", "local"};
    while (const auto space = keyword<Space>(kSpaces)) {
      result.buffers.push_back(declare_buffer(*space));
    }
    while (flag("tensor_map")) result.maps.push_back(tensor_map());
    result.body = rest_of_block();
    if (flag("producer")) result.producer = block();
    std::tie(variables, buffers) = outer;
    return result;
  }

  Block block() {
    tokens.expect("{");
    return rest_of_block();
  }

  Block rest_of_block() {
    const Nested nested(*this);
    Block statements;
    require(
        parts.empty(), "IR line ", tokens.peek().line,
        ": a long function or derivative is outside any statement. Give it a name in a kernel.");
    while (!tokens.accept("}")) append(statements, statement());
    for (const Stmt& stmt : statements) {
      if (const auto* let = stmt.as<Let>()) variables.erase(let->name);
    }
    return statements;
  }

  /// With the lets that its functions and derivatives need.
  Block statement() {
    if (flag("if")) return branch();
    if (flag("for")) return loop();
    if (flag("parallel")) return {parallel()};
    Stmt stmt = simple_statement();
    stmt.location = location();
    return joined({lets_for(stmt), {stmt}});
  }

  /// Comes before any statement inside `stmt` is read.
  Block lets_for(const Stmt& stmt) {
    if (parts.empty()) return {};
    Block lets;
    for (Let& let : parts.take(names_in(stmt))) lets.push_back({std::move(let), stmt.location});
    return lets;
  }

  Block branch() {
    If result{expr(), {}};
    const Location place = location();
    Block statements = lets_for({result, place});
    result.then = block();
    if (flag("else")) result.otherwise = block();
    statements.push_back({std::move(result), place});
    return statements;
  }

  Block loop() {
    For result{new_name(), {}, {}};
    tokens.expect("in");
    result.start = expr();
    tokens.expect("..");
    result.end = expr();
    result.kind = keyword<For::Kind>(kLoopKinds).value_or(For::Kind::Serial);
    if (result.kind == For::Kind::Pipelined) result.stages = expr();
    if (flag("while")) result.condition = expr();
    const Location place = location();
    require(!result.condition || parts.lets_of(result.condition).empty(), place,
            "a loop's condition has a long function or derivative. Keep its value in a variable.");
    Block statements = lets_for({result, place});
    variables[result.name] = result.variable();
    result.body = block();
    variables.erase(result.name);
    statements.push_back({std::move(result), place});
    return statements;
  }

  Stmt parallel() {
    Parallel result;
    do {
      result.indices.push_back(index());
    } while (tokens.accept(","));
    result.layout = layout();
    const Location place = location();
    result.body = block();
    for (const Index& each : result.indices) variables.erase(each.name);
    return {std::move(result), place};
  }

  Stmt simple_statement() {
    if (flag("let")) return {let()};
    if (flag("copy")) return {copy()};
    if (flag("gemm")) return {gemm()};
    if (flag("reduce")) return {reduce()};
    if (flag("barrier")) return {Barrier{}};
    if (flag("print")) return {print()};
    if (flag("abort")) return {print(tokens.string())};
    if (flag("call")) return {Evaluate{expr()}};
    if (flag("fill")) return {Fill{region_before(","), expr()}};
    if (flag("await")) return {Await{count(0), list("[", "]", [&] { return buffer().name; })}};
    if (const auto kind = keyword<Handoff::Kind>(kHandoffs))
      return {Handoff{*kind, buffer().name, flag("rows") ? range() : Range{}}};
    if (!buffers.contains(std::string(tokens.peek().text))) tokens.unexpected("a statement");
    Store store{buffer().name, exprs("[", "]"), {}};
    store.atomic = tokens.accept("+=");
    if (!store.atomic) tokens.expect("=");
    store.value = expr();
    if (store.atomic && flag("returning")) store.previous = buffer().name;
    return {std::move(store)};
  }

  Let let() {
    Let result{new_name(), {}};
    tokens.expect("=");
    result.value = expr();
    variables[result.name] = result.variable();
    return result;
  }

  Print print(std::optional<std::string> cause = {}) {
    Print result{tokens.string(), {}, std::move(cause)};
    while (tokens.accept(",")) result.values.push_back(expr());
    return result;
  }

  Range range() {
    Range result{expr()};
    if (tokens.accept("+:")) result.extent = expr();
    if (flag("until")) result.end = expr();
    return result;
  }

  Region region() {
    const Buffer& named = buffer();
    if (tokens.peek().text != "[") return named.whole();
    return {named.name, list("[", "]", [&] { return range(); })};
  }

  Region region_before(std::string_view separator) {
    Region result = region();
    tokens.expect(separator);
    return result;
  }

  Copy copy() {
    Copy result{region_before("->"), region(), flag("atomic")};
    if (result.atomic && flag("ticket")) {
      const Expr number = expr();
      tokens.expect("at");
      result.ticket = {number, region()};
    }
    if (flag("via")) result.staging = buffer().name;
    return result;
  }

  Gemm gemm() {
    Gemm result{region_before(","),  region_before("->"), region(),
                flag("transpose_a"), flag("transpose_b"), flag("clear")};
    result.tf32 = flag("tf32");
    if (flag("split")) result.split = required_keyword<Gemm::Split>(kSplits);
    if (flag("using")) {
      Gemm::Plan& plan = result.plan.emplace(Gemm::Plan{tokens.word()});
      tokens.expect("warps");
      const std::vector<int> warps = list("[", "]", [&] { return count(); });
      if (warps.size() != 2) tokens.unexpected("two counts of warps before it");
      plan.warps_m = warps[0];
      plan.warps_n = warps[1];
      plan.asynchronous = flag("asynchronous");
      plan.a_behind = flag("a_behind");
      plan.b_behind = flag("b_behind");
      result.transpose_c = plan.asynchronous && flag("transpose_c");
    }
    return result;
  }

  Reduce reduce() {
    Reduce result{required_keyword<Reduce::Kind>(kReductions), region_before("->"),
                  region_before("along")};
    result.dimension = tokens.accept("-") ? -count() : count(0);
    result.accumulate = flag("accumulate");
    result.scope = keyword<Reduce::Scope>(kScopes).value_or(Reduce::Scope::Whole);
    if (flag("via")) result.scratch = buffer().name;
    return result;
  }
};

}  // namespace

Program parse_program(std::string_view text, const Definitions& definitions) {
  require(text.size() <= kLongestText, "the program has ", text.size(),
          " bytes of IR; the limit is ", kLongestText,
          ". Use loops in place of repeated statements.");
  return Parser(text).program(definitions);
}

}  // namespace tlt
