#pragma once

#include <optional>
#include <span>

#include "bindings/python/native/direct_access.h"
#include "bindings/python/native/session.h"

namespace hvd::python {

/// The flags of a call's form.
enum Form : int {
  kWait = 1,     ///< Returns the result, and not a Pending.
  kInPlace = 2,  ///< Writes the results into the inputs.
  kSingle = 4,   ///< Takes and gives one array, and not a list.
  /// Returns a Pending, which hvdcpp's own code waits for at once. Its arrays therefore need no holds.
  kWaitNext = 8,
  kToleratesJoin = 16,  ///< As in core::Collective.
  kInt8 = 32,           ///< An all-reduce travels as int8 between hosts.
};

/// Positions in the tuple of an adapter's array functions, which hvdcpp/_core/collectives/base.py documents.
enum class ArrayFunction : uint8_t {
  kExport,
  kConvert,
  kMoveBeside,
  kAllocate,
  kAdopt,
  kCheckOutput,
  kMarkWritten,
  kCopyBack,
  kRestore,
  kHold,
  kDirectAccess,  ///< It is no function.
  kCount
};

/// A submitted collective, with its arrays. It knows no framework, and calls the adapter's array functions.
class Pending {
 public:
  /// `out` is None, or the arrays that get the results, in the form of `arrays`.
  Pending(std::shared_ptr<Session> session, py::handle functions, int form, py::handle arrays, py::handle out,
          core::Collective&& collective);
  Pending(const Pending&) = delete;
  Pending& operator=(const Pending&) = delete;
  ~Pending();  // NOLINT(bugprone-exception-escape): out of memory here, nothing could be kept safe.

  bool poll();
  /// Returns the result to the first caller that gets it, and None to any other. The result of an alltoall
  /// is a pair: the array, and a list of the rows that came from each member. That of a receive is the
  /// sender's rank. After `timeout` it throws kTimeout, and may be called again.
  py::object wait(std::optional<core::Duration> timeout = std::nullopt);

 private:
  /// Where this rank's results go.
  enum class Destination : uint8_t {
    kNowhere,    ///< It gets none: a send, or a reduce on another rank than the root.
    kInput,      ///< The call works in place.
    kOut,        ///< The caller has passed arrays for them.
    kAllocated,  ///< Their shapes are known, so the adapter makes them before the call.
    kAdopted,    ///< The runtime makes them.
  };

  /// An array that the runtime reads or writes, and everything that must stay alive for it.
  struct Operand {
    py::object given;
    /// The copy that travels in place of `given`, if the runtime cannot address that.
    py::object converted;
    /// What holds the array's memory in place: a capsule, a memoryview or, with direct access, the array.
    py::object memory;
    /// Keeps the memory from being freed, should the array get other memory. Null if nothing has to.
    py::object hold;

    bool is_direct() const { return memory.is(given); }
    const py::object& array() const { return converted ? converted : given; }
  };

  /// One input of a call, and what becomes of it.
  struct Slot {
    Operand input;
    Operand output;
    py::object result;
  };

  bool has(Form flag) const { return (form_ & flag) != 0; }
  bool leaves_arrays_to_user() const { return !has(kWait) && !has(kWaitNext); }
  template <class... Objects>
  py::object call(ArrayFunction function, Objects... objects) const;

  Destination destination_of(const core::Collective& collective, py::handle out) const;
  void take_inputs(py::handle arrays);
  void take_outputs(py::handle out);
  ops::Tensor view(Operand& operand, bool is_written, const core::Collective& collective) const;
  /// A number becomes a CPU array, but has to travel on the GPU if other inputs of its group do.
  void move_numbers_to_gpu(core::Collective& collective);
  ops::Tensor view_input(Operand& input, const core::Collective& collective) const;
  ops::Tensor view_output(Operand& output, const Operand& input, const core::Collective& collective) const;
  void allocate_output(Slot& slot, core::Collective& collective) const;

  bool uses_arrays_later(const core::Collective& collective) const;
  void hold(Operand& operand, bool is_written);
  void hold_arrays(bool with_inputs);
  void call_holds(const char* method) const;

  void wait_for_operation(std::optional<core::Duration> timeout);
  py::object finish_writing(const Operand& operand) const;
  py::object adopt(Slot& slot, ops::OwnedTensor& made) const;
  py::object result_of(size_t index);
  py::object finish();

  std::shared_ptr<Session> session_;
  py::object functions_;
  DirectAccess direct_;
  int form_;
  core::Kind kind_;
  Destination destination_;
  /// `slots_` is one of these two. Most calls have a single array, which then needs no allocation.
  Slot single_;
  std::vector<Slot> group_;
  std::span<Slot> slots_;
  core::Handle operation_;
  bool has_holds_ = false;
  bool is_claimed_ = false;
};

/// Row-major host memory with the dtype and shape of a capsule or a buffer, by the same protocol.
py::object allocate_like(py::object memory);

}  // namespace hvd::python
