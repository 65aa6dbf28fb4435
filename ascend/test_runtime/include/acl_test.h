// What a test can ask the test runtime, beyond ACL.
#pragma once

#include "acl/acl.h"

struct AclTestCounts {
  int64_t allocations, synchronizations, host_copies;  // since the process began
  int64_t live_objects;  // memory, streams, events, graphs, tensors, lists and executors
};

ACL_API AclTestCounts acl_test_counts();

// The rules broken since the last call, a line each. Callers ignore some statuses, so any that no
// test has taken make the process exit with status 3.
ACL_API const char* acl_test_take_faults();
