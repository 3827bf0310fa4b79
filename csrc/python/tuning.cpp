#include <algorithm>

#include "jit/configurations.h"
#include "python/bindings.h"
#include "support/error.h"
#include "tuning/recommend.h"
#include "tuning/tunable.h"

namespace tlt::python {
namespace {

constexpr std::array kTraits{&Problem::aligned, &Problem::variant, &Problem::elaborate};

/// An error starts with the name of the field at fault.
Task make_task(const std::string& name, const std::string& target, int processors,
               const std::string& dtype, const std::array<int64_t, 4>& shape,
               const std::vector<std::string>& traits) {
  const auto& programs = Tunable::all();
  const auto program = std::ranges::find(programs, name, &Tunable::name);
  require(program != programs.end(), "operator is '", name, "'. Give one of ",
          join(programs, ", ", [](const Tunable* each) { return each->name; }), ".");
  const std::optional<DType> type = dtype_named(dtype);
  require(type && is_float(*type), "dtype is '", dtype, "'. Give float16, bfloat16 or float32.");
  const auto [batch, m, n, k] = shape;
  Problem problem{*program, *type, batch, m, n, k, false};
  const auto& known = problem.program->traits;
  for (const std::string& trait : traits) {
    const size_t place = std::ranges::find(known, trait) - known.begin();
    require(place < known.size(), "traits has '", trait, "'. Choose among ", join(known), ".");
    problem.*kTraits.at(place) = true;
  }
  return {problem, &target_named(target), processors};
}

py::dict fields_of(const Task& task) {
  const Problem& problem = task.problem;
  std::vector<std::string_view> traits;
  for (size_t i = 0; i < kTraits.size(); ++i) {
    if (problem.*kTraits.at(i)) traits.push_back(problem.program->traits.at(i));
  }
  return py::dict("operator"_a = problem.program->name, "target"_a = task.target->name,
                  "processors"_a = task.processors, "dtype"_a = to_text(problem.dtype),
                  "shape"_a = std::array{problem.batch, problem.m, problem.n, problem.k},
                  "traits"_a = traits);
}

py::dict as_dict(const SearchSpace& space, const Configuration& configuration) {
  py::dict result;
  for (const SearchSpace::Knob& knob : space.knobs)
    result[py::cast(knob.name)] = configuration.*knob.field;
  return result;
}

py::list ranking_of(const Task& task) {
  const SearchSpace space(task);
  py::list rows;
  for (const auto& [configuration, estimate] : rank_configurations(task)) {
    rows.append(py::make_tuple(as_dict(space, configuration), estimate.microseconds, estimate.limit,
                               estimate.waves, estimate.registers, estimate.shared_bytes,
                               estimate.objection));
  }
  return rows;
}

py::list spills_of(const jit::Trial& trial) {
  py::list rows;
  for (const auto& [task, is_tuned, first, first_bytes, used, used_bytes] : trial.spills) {
    const SearchSpace space(task);
    rows.append(py::make_tuple(task, is_tuned, as_dict(space, first), first_bytes,
                               as_dict(space, used), used_bytes));
  }
  return rows;
}

}  // namespace

void bind_tuning(py::module_& module) {
  using Given = SearchSpace::Settings;
  py::class_<Task>(module, "Task")
      .def(py::init(&make_task), "operator"_a, "target"_a, "processors"_a, "dtype"_a, "shape"_a,
           "traits"_a)
      .def("fields", fields_of)
      .def("ranking", ranking_of)
      .def("rounded", &Task::rounded)
      .def("chosen",
           [](const Task& self) {
             const jit::Device device{.target = self.target, .processors = self.processors};
             return as_dict(SearchSpace(self), jit::choose_configuration(self.problem, device));
           })
      .def("substitutes",
           [](const Task& self) {
             const auto [configurations, count] = recommend(self);
             py::list others;
             for (int i = 1; i < count; ++i)
               others.append(as_dict(SearchSpace(self), configurations.at(i)));
             return others;
           })
      .def("check", [](const Task& self,
                       const Given& given) { std::ignore = SearchSpace(self).parse(given); })
      .def("adopt", [](const Task& self, const Given& given) {
        jit::set_tuned_configuration(self, SearchSpace(self).parse(given));
      });
  module.def("forget_tuned_configurations", jit::forget_tuned_configurations);

  using Until = jit::Trial::Until;
  py::enum_<Until>(module, "Until")
      .value("CHOSEN", Until::Chosen)
      .value("COMPILED", Until::Compiled)
      .value("LAUNCHED", Until::Launched);
  py::class_<jit::Trial>(module, "Trial")
      .def(py::init([](Until until) { return jit::Trial{{}, until}; }), "until"_a = Until::Launched)
      .def(py::init([](const Task& task, const Given& given, Until until) {
             return jit::Trial{SearchSpace(task).parse(given), until};
           }),
           "task"_a, "configuration"_a, "until"_a = Until::Launched)
      .def_readwrite("options", &jit::Trial::options)
      .def_readwrite("adapts", &jit::Trial::adapts)
      .def_readwrite("splits_sums", &jit::Trial::splits_sums)
      .def_readwrite("prefers_sums", &jit::Trial::prefers_sums)
      .def("spills", spills_of)
      .def_property_readonly("task",
                             [](const jit::Trial& self) {
                               return self.tasks.empty() ? std::nullopt
                                                         : std::optional(self.tasks.back());
                             })
      .def_readwrite("only", &jit::Trial::only)
      .def_property_readonly("tasks", [](const jit::Trial& self) { return self.tasks; });
  module.def("exchange_trial", jit::exchange_trial, py::return_value_policy::reference);
}

}  // namespace tlt::python
