#pragma once

#include <gmock/gmock.h>

#include "ops/mpi/library.h"

namespace hvd::ops::mpi {

struct MockLibrary : Library {
  MOCK_METHOD(Flavor, flavor, (), (const, override));
  MOCK_METHOD(std::string, description, (), (const, override));
  MOCK_METHOD(bool, is_initialized, (), (override));
  MOCK_METHOD(bool, is_finalized, (), (override));
  MOCK_METHOD(void, initialize, (int), (override));
  MOCK_METHOD(int, thread_level, (), (override));
  MOCK_METHOD(void, finalize, (), (override));
  MOCK_METHOD(void, before_finalize, (void (*)()), (override));
  MOCK_METHOD(Comm, world, (), (const, override));
  MOCK_METHOD(Comm, self, (), (const, override));
  MOCK_METHOD(int, rank, (Comm), (override));
  MOCK_METHOD(int, size, (Comm), (override));
  MOCK_METHOD(Comm, subset, (Comm, std::span<const int>), (override));
  MOCK_METHOD(Transfer, duplicate, (Comm, Comm&), (override));
  MOCK_METHOD(void, return_errors, (Comm), (override));
  MOCK_METHOD(void, free, (Comm), (override));
  MOCK_METHOD(Transfer, send, (Comm, int, int, ConstBytes), (override));
  MOCK_METHOD(Transfer, receive, (Comm, int, int, Bytes), (override));
  MOCK_METHOD(Transfer, allgather, (Comm, ConstBytes, Bytes), (override));
  MOCK_METHOD(Transfer, allgatherv, (Comm, ConstBytes, Bytes, const int*, const int*), (override));
  MOCK_METHOD(Transfer, broadcast, (Comm, Bytes, int), (override));
  MOCK_METHOD(Transfer, allreduce, (Comm, ConstBytes, Bytes, DType, Combine), (override));
  MOCK_METHOD(Transfer, reducescatter, (Comm, ConstBytes, Bytes, const int*, DType, Combine), (override));
  MOCK_METHOD(bool, test, (Transfer), (override));
  MOCK_METHOD(std::optional<size_t>, test_receive, (Transfer), (override));
  MOCK_METHOD(void, cancel, (Transfer), (override));
};

}  // namespace hvd::ops::mpi
