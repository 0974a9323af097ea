target_sources(hvdcpp_core PRIVATE
  arrival_order.cpp
  bucket_sender.cpp
  buckets.cpp
  gradient_reducer.cpp
  gradient_states.cpp
  loop_check.cpp
  optimizer_registry.cpp
  replica_check.cpp
  round_scheduler.cpp
  training_lock.cpp)
