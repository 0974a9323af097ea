#include "bindings/python/native/session.h"

#include <pybind11/stl.h>

#include <optional>

#include "bindings/python/native/application.h"
#include "ops/base/processes.h"
#include "ops/mpi/abi.h"

namespace hvd::python {

const core::Check& check_signals() {
  static const core::Check kCheck = [] {
    const py::gil_scoped_acquire gil;
    if (PyErr_CheckSignals() != 0) throw py::error_already_set();
  };
  return kCheck;
}

Session::Session(const core::Launch& launch, core::Options options) {
  describe_application(options);
  const py::gil_scoped_release no_gil;
  runtime_ = std::make_shared<core::Runtime>(launch, options, check_signals());
}

Session::~Session() = default;

void Session::wait(core::Operation& operation) {
  const py::gil_scoped_release no_gil;
  runtime_->wait(operation, check_signals());
}

void Session::keep_alive(core::Handle operation, py::object tensors) {
  release_orphans();
  orphans_.emplace_back(std::move(operation), std::move(tensors));
}

void Session::release_orphans() {
  // Every wait gets here, and thousands of dropped sends may be pending. So those in use take turns.
  constexpr size_t kMostInUse = 32;
  for (size_t in_use = 0; in_use < std::min(orphans_.size(), kMostInUse);) {
    // Releasing a tensor can run any Python code, so it leaves the queue first.
    auto orphan = std::move(orphans_.front());
    orphans_.pop_front();
    if (!uses_tensors(*orphan.first)) continue;
    orphans_.push_back(std::move(orphan));
    ++in_use;
  }
}

void Session::shutdown() {
  if (const auto optimizers = optimizers_.lock()) optimizers->record_final_weights();
  {
    const py::gil_scoped_release no_gil;
    runtime_->shutdown();
  }
  std::exchange(orphans_, {});
}

namespace {

/// The launcher's job. It shrinks to `subset`, if that is not empty, or to the MPI communicator `comm`.
std::shared_ptr<Session> join_launched_job(std::vector<int> subset, std::optional<uintptr_t> comm) {
  auto launch = core::Launch::from_environment();
  launch.subset = std::move(subset);
  launch.comm = comm;
  return std::make_shared<Session>(launch, core::Options::for_launch(launch));
}

/// A scheduler's variables do not count, since scripts often set those themselves for torch.distributed.
bool has_launcher() {
  const core::Launcher launcher = core::Launch::from_environment().launcher;
  return launcher != core::Launcher::kNone && launcher != core::Launcher::kScheduler;
}

/// A job of processes on this host that have agreed on its name and their ranks by other means.
std::shared_ptr<Session> join_named_job(std::string job, int rank, int size) {
  const core::Launch launch{
      .rank = rank, .size = size, .local_size = size, .job = std::move(job), .is_child = has_launcher()};
  auto options = core::Options::from_environment();
  options.backend = core::BackendChoice::kSharedMemory;  // MPI knows only the launcher's processes.
  return std::make_shared<Session>(launch, std::move(options));
}

/// The same for processes on any hosts. `address` is rank 0's, and `port` stands for MASTER_PORT.
std::shared_ptr<Session> join_job_at(std::string address, int port, std::string secret, int rank, int size) {
  core::Launch launch{.rank = rank, .size = size, .local_size = core::Launch::kUnknown};
  launch.meet_at({.address = std::move(address), .master_port = port, .secret = std::move(secret)});
  return std::make_shared<Session>(launch, core::Options::for_launch(launch));
}

/// This process's rank and the size, if a launcher started it for a job that the runtime can join.
std::optional<std::pair<int, int>> launched_rank_and_size() {
  const auto launch = core::Launch::from_environment();
  if (launch.launcher == core::Launcher::kNone || core::RankClaim::has_parent_in_job(launch)) return {};
  return std::pair(launch.rank, launch.size);
}

void check_adasum(Session& session, int set, bool on_gpu) {
  try {
    session.runtime().check_adasum(set, on_gpu ? core::Device::kCuda : core::Device::kCpu);
  } catch (const core::Error& error) {
    py::set_error(PyExc_NotImplementedError, error.what());
    throw py::error_already_set();
  }
}

/// The warning, or an empty text. A rank that does not wait is ending, and leaves the warning to its runtime.
std::string compare_unwrapped_weights(Session& session, std::string key, std::string parameter,
                                      uint64_t checksum, bool waits) {
  core::UnwrappedCheck& check = session.runtime().unwrapped_check();
  const core::UnwrappedWeights weights{std::move(key), std::move(parameter), checksum};
  if (waits) return check.compare(weights, core::UnwrappedCheck::patience(session.runtime().options()));
  check.share(weights);
  return "";
}

void bind_placement(py::class_<Session, std::shared_ptr<Session>>& session) {
  const auto field = [&](const char* name, int core::Placement::*member) {
    session.def_property_readonly(name,
                                  [member](Session& self) { return self.runtime().placement().*member; });
  };
  field("rank", &core::Placement::rank);
  field("size", &core::Placement::size);
  field("local_rank", &core::Placement::local_rank);
  field("local_size", &core::Placement::local_size);
  field("cross_rank", &core::Placement::cross_rank);
  field("cross_size", &core::Placement::cross_size);
  session.def_property_readonly("is_child", [](Session& self) { return self.runtime().is_child(); });
  session.def_property_readonly("has_time_for_transfers",
                                [](Session& self) { return self.runtime().has_time_for_transfers(); });
  session.def_property_readonly("is_homogeneous",
                                [](Session& self) { return self.runtime().placement().is_homogeneous; });
}

}  // namespace

std::vector<core::Term> to_terms(const Terms& pairs) {
  std::vector<core::Term> terms;
  terms.reserve(pairs.size());
  for (const auto& [subject, value] : pairs) terms.push_back({subject, value});
  return terms;
}

void bind_session(py::module_& module) {
  module.def("is_mpi_job", [] {
    return core::is_mpi_job(core::Launch::from_environment(), core::Options::from_environment());
  });

  module.def("mpi_threads_supported", [] {
    ops::mpi::Library* library = ops::mpi::running();
    if (library == nullptr) return !core::Options::from_environment().mpi_threads_disable;
    return library->thread_level() == ops::mpi::kThreadMultiple;
  });

  module.def("launched_rank_and_size", &launched_rank_and_size);
  module.def("has_launcher", &has_launcher);
  module.def("container_identity", &ops::container_identity);

  const py::call_guard<py::gil_scoped_release> no_gil;
  py::class_<Session, std::shared_ptr<Session>> session(module, "Session");
  bind_placement(session);
  session.def(py::init(&join_launched_job))
      .def_static("join_named_job", &join_named_job)
      .def_static("join_job_at", &join_job_at)
      .def_property_readonly("is_running", [](Session& self) { return self.runtime().is_running(); })
      .def("shutdown", &Session::shutdown)
      .def("check_adasum", &check_adasum)
      .def("checks_unwrapped_weights",
           [](Session& self) { return self.runtime().checks_unwrapped_weights(); })
      .def("compare_unwrapped_weights", &compare_unwrapped_weights, no_gil)
      .def(
          "start_timeline",
          [](Session& self, const std::string& path, bool mark_cycles) {
            self.runtime().start_timeline(path, mark_cycles);
          },
          no_gil)
      .def(
          "stop_timeline", [](Session& self) { self.runtime().stop_timeline(); }, no_gil)
      .def(
          "barrier", [](Session& self, int set) { self.runtime().barrier(set, check_signals()); }, no_gil)
      .def(
          "join",
          [](Session& self, int gpu) {
            self.runtime().streams().prefer_gpu(gpu);
            return self.runtime().join(check_signals());
          },
          no_gil)
      .def(
          "agree",
          [](Session& self, std::string topic, const Terms& terms, int set) {
            self.runtime().agree(std::move(topic), to_terms(terms), set, check_signals());
          },
          no_gil)
      .def(
          "add_process_set",
          [](Session& self, const std::vector<int>& ranks) {
            return self.runtime().add_process_set(core::RankSet(ranks), check_signals());
          },
          no_gil)
      .def(
          "remove_process_set",
          [](Session& self, int set) { self.runtime().remove_process_set(set, check_signals()); }, no_gil);
}

}  // namespace hvd::python
