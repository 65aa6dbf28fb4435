// The card's code on the test runtime, and the rules that the test runtime holds it to.
#include <thread>

#include "acl_test.h"
#include "aclnn/acl_device.h"
#include "tests/layer_checks.h"

namespace ascend_test {
namespace {

Problem tiny_problem() { return problem_like("gpt-oss", {3, 16, 16, 4, 2}, Type::kInt8); }

void expect_no_broken_rule() {
  const std::string faults = acl_test_take_faults();
  expect(faults.empty(), faults);
  CHECK(acl_test_counts().live_objects == 0);
}

// `misuse` gets a card and 64 bytes of its memory.
void expect_broken_rule(const std::string& words,
                        const std::function<void(AclDevice&, void*)>& misuse) {
  {
    AclDevice card(0);
    void* memory = card.allocate(64);
    try {
      misuse(card, memory);
    } catch (const std::runtime_error& error) {
      expect(std::string(error.what()).find(words) != std::string::npos, error.what());
    }
    card.release(memory);
  }
  const std::string faults = acl_test_take_faults();
  expect(faults.find(words) != std::string::npos, "'" + faults + "' lacks '" + words + "'");
}

CombineCall<> copy_of_floats(void* from, void* to, int64_t count) {
  return {{from, Type::kFloat32, {1, 1, count}}, {}, {}, {}, {to, Type::kFloat32, {1, count}}};
}

}  // namespace

TEST(card_gives_the_emulators_bits_from_any_thread) {
  {
    AclDevice first(0);
    AclDevice second(1);
    for (const Problem& problem : {tiny_problem(), make_problem({3, 16, 16, 4, 2}, kHalves[0])}) {
      DeviceLayer layer(first, problem);
      std::thread([&layer] { layer.run_all(); }).join();
      CHECK(layer.y() == run_layer(soc_with(2), problem));
    }
  }
  expect_no_broken_rule();
}

TEST(card_leaves_the_threads_context_alone) {
  {
    AclDevice first(0);
    AclDevice second(1);
    aclrtContext before = nullptr, after = nullptr;
    CHECK(aclrtGetCurrentContext(&before) == ACL_SUCCESS);
    first.synchronize(nullptr);
    second.synchronize(nullptr);
    CHECK(aclrtGetCurrentContext(&after) == ACL_SUCCESS && after == before);
  }
  expect_no_broken_rule();
}

TEST(card_leaks_nothing_when_a_launch_fails) {
  {
    AclDevice card(0);
    const DeviceLayer unused(card, tiny_problem());
    const auto no_room = [](size_t) -> void* { throw std::invalid_argument("no room"); };
    expect_rejection("no room",
                     [&] { card.launch(copy_of_floats(nullptr, nullptr, 1), nullptr, no_room); });
    expect_rejection("no Ascend card 2", [] { AclDevice(2).synchronize(nullptr); });
  }
  expect_no_broken_rule();
}

TEST(runtime_runs_nothing_before_a_wait) {
  {
    AclDevice card(0);
    auto* memory = static_cast<float*>(card.allocate(64));
    float values[2] = {1, 2};
    card.upload(memory, values, sizeof values, nullptr);
    card.launch(copy_of_floats(memory, memory + 1, 1), nullptr, {});
    CHECK(aclrtMemcpy(values, 8, memory, 8, ACL_MEMCPY_DEVICE_TO_HOST) == ACL_SUCCESS);
    CHECK(values[1] == 2);
    card.download(values, memory, sizeof values, nullptr);
    CHECK(values[1] == 1);
    card.release(memory);
  }
  expect_no_broken_rule();
}

TEST(runtime_finds_misused_memory) {
  expect_broken_rule("leaked: memory", [](AclDevice& card, void*) { card.allocate(8); });
  expect_broken_rule("destroyed", [](AclDevice& card, void* memory) { card.release(memory); });
  expect_broken_rule("after aclrtFree", [](AclDevice& card, void* memory) {
    void* source = card.allocate(64);
    card.launch(copy_of_floats(source, memory, 16), nullptr, {});
    card.release(source);
    card.synchronize(nullptr);
  });
  expect_broken_rule("passes the end", [](AclDevice& card, void* memory) {
    const std::vector<uint8_t> bytes(65);
    card.upload(memory, bytes.data(), bytes.size(), nullptr);
  });
  expect_broken_rule("a host address", [](AclDevice& card, void* memory) {
    float value = 0;
    card.launch(copy_of_floats(&value, memory, 1), nullptr, {});
    card.synchronize(nullptr);
  });
  expect_broken_rule("another card's", [](AclDevice&, void* memory) {
    const float value = 0;
    AclDevice(1).upload(memory, &value, sizeof value, nullptr);
  });
}

TEST(runtime_enforces_alignment) {
  expect_broken_rule("source is not aligned", [](AclDevice& card, void* memory) {
    card.copy(memory, static_cast<uint8_t*>(memory) + 32, 8, nullptr);
  });
  expect_broken_rule("target is not aligned", [](AclDevice& card, void* memory) {
    card.copy(static_cast<uint8_t*>(memory) + 32, memory, 8, nullptr);
  });
  expect_broken_rule("workspace is not aligned", [](AclDevice& card, void* memory) {
    card.launch(copy_of_floats(memory, memory, 1), nullptr,
                [memory](size_t) { return static_cast<uint8_t*>(memory) + 32; });
  });
}

TEST(runtime_refuses_the_stream_of_another_context) {
  expect_broken_rule("another context", [](AclDevice&, void*) {
    aclrtStream stream = nullptr;
    aclrtContext created = nullptr;
    aclrtCreateStream(&stream);
    aclrtCreateContext(&created, 0);
    aclrtSynchronizeStream(stream);
    aclrtDestroyContext(created);
  });
}

TEST(runtime_enforces_the_rules_of_capture) {
  expect_broken_rule("default stream cannot", [](AclDevice&, void*) {
    aclmdlRICaptureBegin(nullptr, ACL_MODEL_RI_CAPTURE_MODE_GLOBAL);
  });
  expect_broken_rule("synchronised during its capture", [](AclDevice& card, void*) {
    card.capture([&card] { card.synchronize(nullptr); });
  });
  expect_broken_rule("not allowed during a capture", [](AclDevice& card, void* memory) {
    float value = 0;
    card.capture([&] { aclrtMemcpy(&value, 4, memory, 4, ACL_MEMCPY_DEVICE_TO_HOST); });
  });
  // A replay uses the addresses that were captured.
  expect_broken_rule("after aclrtFree", [](AclDevice& card, void* memory) {
    void* source = card.allocate(64);
    const auto replay = card.capture([&] { card.copy(memory, source, 64, nullptr); });
    card.release(source);
    replay();
    card.synchronize(nullptr);
  });
}

}  // namespace ascend_test
