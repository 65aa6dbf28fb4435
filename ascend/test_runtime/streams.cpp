// Streams, events and captured graphs.
#include <chrono>
#include <optional>
#include <utility>

#include "test_runtime/state.h"

namespace acl_test {
namespace {

using Clock = std::chrono::steady_clock;
using Event = std::optional<Clock::time_point>;

Stream& created_stream_at(aclrtStream handle) {
  require(handle != nullptr, "the default stream cannot be used here");
  Stream& stream = object_at<Stream>(handle, "stream");
  require(stream.context == current_context().handle(), "the stream belongs to another context");
  return stream;
}

Stream& stream_at(aclrtStream handle) {
  if (handle != nullptr) return created_stream_at(handle);
  require(state().captures == 0, "the default stream cannot be used during a capture");
  return current_context().default_stream;
}

void synchronize(Stream& stream) {
  require(!stream.captured, "a stream cannot be synchronised during its capture");
  ++state().counts.synchronizations;
  for (const Task& task : std::exchange(stream.queued, {})) task();
}

}  // namespace

void enqueue(aclrtStream stream, Task task) {
  Stream& target = stream_at(stream);
  (target.captured ? *target.captured : target.queued).push_back(with_any_failure(std::move(task)));
}

}  // namespace acl_test

using namespace acl_test;

aclError aclrtCreateStream(aclrtStream* stream) {
  return guarded(__func__, [&] {
    *stream = add_object({"stream", current_card(), Stream{current_context().handle()}});
  });
}

aclError aclrtDestroyStream(aclrtStream stream) {
  return guarded(__func__, [&] {
    const Stream& done = created_stream_at(stream);
    require(done.queued.empty() && !done.captured, "the stream still has work");
    remove_object<Stream>(stream, "stream");
  });
}

aclError aclrtSynchronizeStream(aclrtStream stream) {
  return guarded(__func__, [&] { synchronize(stream_at(stream)); });
}

// Despite its name, it waits for the current context alone.
aclError aclrtSynchronizeDevice() {
  return guarded(__func__, [] {
    synchronize(current_context().default_stream);
    for (auto& [handle, object] : state().objects) {
      auto* stream = std::any_cast<Stream>(&object.value);
      if (stream != nullptr && stream->context == current_context().handle()) synchronize(*stream);
    }
  });
}

aclError aclrtCreateEvent(aclrtEvent* event) {
  return guarded(__func__, [&] { *event = add_object({"event", current_card(), Event()}); });
}

aclError aclrtDestroyEvent(aclrtEvent event) {
  return guarded(__func__, [&] { remove_object<Event>(event, "event"); });
}

aclError aclrtRecordEvent(aclrtEvent event, aclrtStream stream) {
  return guarded(__func__, [&] {
    enqueue(stream, [event] { object_at<Event>(event, "event") = Clock::now(); });
  });
}

aclError aclrtEventElapsedTime(float* milliseconds, aclrtEvent start, aclrtEvent end) {
  return guarded(__func__, [&] {
    const Event first = object_at<Event>(start, "event");
    const Event last = object_at<Event>(end, "event");
    if (!first || !last) throw BrokenRule("an event has not happened yet");
    *milliseconds = std::chrono::duration<float, std::milli>(*last - *first).count();
  });
}

aclError aclmdlRICaptureBegin(aclrtStream stream, aclmdlRICaptureMode /*mode*/) {
  return guarded(__func__, [&] {
    require(!created_stream_at(stream).captured, "the stream is being captured already");
    stream_at(stream).captured.emplace();
    ++state().captures;
  });
}

aclError aclmdlRICaptureEnd(aclrtStream stream, aclmdlRI* graph) {
  return guarded(__func__, [&] {
    std::optional<Graph> captured = std::exchange(stream_at(stream).captured, std::nullopt);
    if (!captured) throw BrokenRule("the stream is not being captured");
    --state().captures;
    *graph = add_object({"graph", current_card(), std::move(*captured)});
  });
}

// A replay uses the addresses and the tiling that were captured.
aclError aclmdlRIExecuteAsync(aclmdlRI graph, aclrtStream stream) {
  return guarded(__func__, [&] {
    enqueue(stream, [graph] {
      for (const Task& task : object_at<Graph>(graph, "graph")) task();
    });
  });
}

aclError aclmdlRIDestroy(aclmdlRI graph) {
  return guarded(__func__, [&] { remove_object<Graph>(graph, "graph"); });
}
