// The definitions of TensorFlow's ops, and their shapes. SavedModels store these names and attributes, so an
// attribute may be added, with a default, but none may change.

#include "bindings/python/native/graph/tensorflow_ops.h"

#include <pybind11/stl.h>

#include <limits>
#include <optional>
#include <vector>

#include "bindings/python/native/graph/tensorflow_kernels.h"

namespace hvd::python::graph::tensorflow {
namespace {

std::optional<Api>& loaded_api() {
  static std::optional<Api> loaded;
  return loaded;
}

using OwnedShape = std::unique_ptr<ShapeHandle, void (*)(ShapeHandle*)>;
OwnedShape own_shape(ShapeHandle* shape = api().new_shape()) { return {shape, api().delete_shape}; }

OwnedShape vector_of_any_length(ShapeContext* context) {
  return own_shape(api().vector_shape(context, static_cast<size_t>(-1)));
}

void keep_shapes(ShapeContext* context, Status* status) {
  for (int i = 0; i < api().input_shape_count(context); ++i) {
    const OwnedShape shape = own_shape();
    api().get_input_shape(context, i, shape.get(), status);
    api().set_output_shape(context, i, shape.get(), status);
  }
}

/// The output has the input's shape but for the number of rows. A scalar is one row.
void forget_rows(ShapeContext* context, int index, Status* status) {
  const OwnedShape shape = own_shape();
  api().get_input_shape(context, index, shape.get(), status);
  const OwnedShape row = own_shape();
  const int64_t first = api().rank_of(context, shape.get()) == 0 ? 0 : 1;
  api().subshape(context, shape.get(), first, std::numeric_limits<int64_t>::max(), row.get(), status);
  api().concatenate_shapes(context, vector_of_any_length(context).get(), row.get(), shape.get(), status);
  api().set_output_shape(context, index, shape.get(), status);
}

void change_rows(ShapeContext* context, Status* status) {
  for (int i = 0; i < api().input_shape_count(context); ++i) forget_rows(context, i, status);
}

void alltoall_shapes(ShapeContext* context, Status* status) {
  forget_rows(context, 0, status);
  api().set_output_shape(context, 1, vector_of_any_length(context).get(), status);
}

void scalar_result(ShapeContext* context, Status* status) {
  api().set_output_shape(context, 0, own_shape(api().scalar_shape(context)).get(), status);
}

void no_result(ShapeContext* /*context*/, Status* /*status*/) {}

using Specs = std::vector<std::string>;

struct OpDefinition {
  const char* name;
  Task task;
  void (*shapes)(ShapeContext*, Status*);
  Specs inputs;
  Specs outputs;
  Specs attributes;
};

/// A collective's attributes, which `Call` in hvdcpp/tensorflow/_call.py describes.
Specs collective_attributes(const char* types) {
  return {types,
          "kind: int",
          "label: string",
          "naming: int",
          "process_set: int",
          "reduction: int",
          "prescale_bits: int",
          "postscale_bits: int",
          "root: int",
          "compression: int",
          "tolerates_join: int",
          "terms: string"};
}

std::vector<OpDefinition> op_definitions() {
  const Specs group = collective_attributes("T: list(type)");
  const auto collective = [&](const char* name, void (*shapes)(ShapeContext*, Status*)) {
    return OpDefinition{name, Task::kCollective, shapes, {"tensors: T"}, {"results: T"}, group};
  };
  return {
      collective("HvdcppAllreduce", keep_shapes),
      collective("HvdcppBroadcast", keep_shapes),
      collective("HvdcppAllgather", change_rows),
      collective("HvdcppReducescatter", change_rows),
      {"HvdcppAlltoall",
       Task::kCollective,
       alltoall_shapes,
       {"tensor: T", "splits: int64"},
       {"result: T", "received_splits: int32"},
       collective_attributes("T: type")},
      {"HvdcppCompare",
       Task::kCompare,
       no_result,
       {"weights: T"},
       {},
       {"T: list(type)", "label: string", "naming: int", "process_set: int", "labels: string"}},
      {"HvdcppJoin", Task::kJoin, scalar_result, {}, {"last_rank: int32"}, {}},
      {"HvdcppQuery", Task::kQuery, scalar_result, {}, {"value: int32"}, {"query: int", "process_set: int"}}};
}

void define_op(const OpDefinition& op) {
  OpBuilder* builder = api().new_op(op.name);
  for (const std::string& spec : op.attributes) api().add_attribute(builder, spec.c_str());
  for (const std::string& spec : op.inputs) api().add_input(builder, spec.c_str());
  for (const std::string& spec : op.outputs) api().add_output(builder, spec.c_str());
  // TensorFlow would fold a stateless op into a constant, merge it with its twin, or prune it.
  api().set_stateful(builder, true);
  api().set_shape_function(builder, op.shapes);
  const OwnedStatus status = make_status();
  api().register_op(builder, status.get());
  check(status.get());

  Specs arguments;
  for (const Specs* side : {&op.inputs, &op.outputs}) {
    for (const std::string& spec : *side) arguments.push_back(spec.substr(0, spec.find(':')));
  }
  register_kernels(op.name, op.task, arguments);
}

/// Returns the names of the ops. The GIL keeps two calls apart.
Specs register_tensorflow_ops(const std::string& library) {
  const bool is_first = !loaded_api();
  if (is_first) loaded_api().emplace(library);
  Specs names;
  for (const OpDefinition& op : op_definitions()) {
    if (is_first) define_op(op);
    names.emplace_back(op.name);
  }
  return names;
}

}  // namespace

const Api& api() { return *loaded_api(); }

}  // namespace hvd::python::graph::tensorflow

namespace hvd::python::graph {

void bind_tensorflow(pybind11::module_& module) {
  module.def("register_tensorflow_ops", &tensorflow::register_tensorflow_ops);
}

}  // namespace hvd::python::graph
