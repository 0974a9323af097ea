target_sources(hvdcpp_core PRIVATE
  gradient_reducer.cpp
  reducer_group.cpp
  replica_check.cpp)
