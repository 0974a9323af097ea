add_library(hvdcpp_core STATIC
  collective.cpp
  coordinator.cpp
  device/device_executor.cpp
  device/streams.cpp
  executor.cpp
  launch.cpp
  ledger.cpp
  log.cpp
  negotiation/codec.cpp
  negotiation/fusion.cpp
  negotiation/negotiator.cpp
  negotiation/request.cpp
  negotiation/tree.cpp
  negotiation/tree_node.cpp
  negotiation/validation.cpp
  options.cpp
  reducer/gradient_reducer.cpp
  reducer/reducer_group.cpp
  runtime.cpp
  transport/cluster.cpp
  transport/cluster_transport.cpp
  transport/host_transport.cpp
  transport/probe.cpp
  transport/transport.cpp
  transport/tree_link.cpp)
target_link_libraries(hvdcpp_core PUBLIC hvdcpp_ops)
