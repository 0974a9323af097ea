target_sources(hvdcpp_core PRIVATE
  bucket_sender.cpp
  gradient_reducer.cpp
  gradient_states.cpp
  loop_check.cpp
  optimizer_registry.cpp
  replica_check.cpp
  round_scheduler.cpp
  training_lock.cpp)
