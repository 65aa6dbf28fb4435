// UB: its division into buffers and queues, and the checks on every access to it.
#include <algorithm>

#include "emulator/core.h"

namespace ascend_sim {
namespace {

constexpr int kMostBuffers = 64;
constexpr size_t kMostBuffersPerPosition = 8;

using State = Buffer::State;

Event reversed(Event event) { return {event.to, event.from}; }

void mark_undefined(Core& core, const Buffer& buffer) {
  std::memset(&core.ub.undefined[buffer.address], 1, buffer.bytes);
}

int reserve(Core& core, uint32_t bytes, State state, Site site) {
  UnifiedBuffer& ub = core.ub;
  core.require(bytes > 0, Rule::kParameter, site, "a buffer cannot be empty");
  core.require(++ub.live_buffers <= kMostBuffers, Rule::kCapacity, site, "more than 64 buffers");
  const Buffer buffer{ub.reserved, (bytes + kBlock - 1) / kBlock * kBlock, state};
  ub.reserved += buffer.bytes;
  if (ub.reserved > usable_ub(core.chip->soc)) {
    core.fail(Rule::kCapacity, site,
              "the buffers need " + std::to_string(ub.reserved) + " bytes, and UB offers " +
                  std::to_string(usable_ub(core.chip->soc)));
  }
  if (ub.reserved > ub.data.size()) {
    ub.data.resize(ub.reserved, 0xff);
    ub.undefined.resize(ub.reserved);
    ub.history.resize(ub.reserved / kBlock);
  }
  core.report.ub = std::max(core.report.ub, ub.reserved);
  mark_undefined(core, buffer);
  ub.buffers.push_back(buffer);
  return static_cast<int>(ub.buffers.size()) - 1;
}

Buffer& buffer_at(Core& core, int buffer) { return core.ub.buffers[static_cast<size_t>(buffer)]; }

const Buffer& leased_buffer(const Core& core, const Local& at, Site site) {
  core.require(at.buffer >= 0, Rule::kBufferUse, site, "the tensor was never allocated");
  const Buffer& buffer = core.ub.buffers[static_cast<size_t>(at.buffer)];
  core.require(buffer.state != State::kQueued, Rule::kBufferUse, site,
               "the tensor is between EnQue and DeQue");
  core.require(buffer.state == State::kUsable && buffer.lease == at.lease, Rule::kBufferUse, site,
               "the tensor has been freed");
  return buffer;
}

Queue& queue_at(Core& core, int queue, Site site) {
  core.require(queue >= 0 && !core.ub.queues[static_cast<size_t>(queue)].reset, Rule::kBufferUse,
               site, "the queue lacks its InitBuffer");
  return core.ub.queues[static_cast<size_t>(queue)];
}

Buffer& buffer_in(Core& core, const Queue& queue, const Local& tensor, Site site) {
  leased_buffer(core, tensor, site);
  core.require(std::count(queue.buffers.begin(), queue.buffers.end(), tensor.buffer) == 1,
               Rule::kBufferUse, site, "the tensor is not from this queue");
  return buffer_at(core, tensor.buffer);
}

void await_pending(Core& core, Buffer& buffer, Event event) {
  if (buffer.event_id >= 0) await_queue_flag(core, event, buffer.event_id);
  buffer.event_id = -1;
}

void retire_queues(Core& core, Site site) {
  for (Queue& queue : core.ub.queues) {
    if (queue.reset) continue;
    for (const int id : queue.buffers) {
      Buffer& buffer = buffer_at(core, id);
      core.require(buffer.state == State::kFree, Rule::kBufferUse, site,
                   "a tensor of a queue was never freed");
      await_pending(core, buffer, reversed(queue.filled));
    }
    queue.reset = true;
  }
}

void require_after(const Core& core, const Instruction& by, Access access, Pipe pipe, uint32_t time,
                   const char* earlier) {
  if (core.is_after(by.pipe, core.first_agent + static_cast<uint32_t>(pipe), time)) return;
  const std::string cure = pipe == by.pipe
                               ? std::string("PipeBarrier<PIPE_") + name_of(pipe) + ">"
                               : std::string("flag ") + name_of(pipe) + "_" + name_of(by.pipe);
  core.fail(Rule::kPipeHazard, by.site,
            std::string("this ") + (access == Access::kWrite ? "write" : "read") +
                " of UB is not ordered after the " + earlier + " at " +
                text_of(core.issued[index_of(pipe)][time - 1]) + "; it needs " + cure);
}

void record_write(const Core& core, const Instruction& by, BlockHistory& block) {
  core.require(block.read[index_of(by.pipe)] != by.time, Rule::kOverlap, by.site,
               "the target overlaps a source without being the same");
  for (size_t pipe = 0; pipe < kPipes; ++pipe) {
    require_after(core, by, Access::kWrite, static_cast<Pipe>(pipe), block.read[pipe], "read");
  }
  if (block.unread_load) {
    core.fail(Rule::kUnreadLoad, by.site,
              "nothing has read what was loaded at " +
                  text_of(core.issued[index_of(Pipe::kLoad)][block.written - 1]));
  }
  block.written = by.time;
  block.writer = by.pipe;
  block.unread_load = by.pipe == Pipe::kLoad;
}

}  // namespace

void open_pipe(Site site) {
  Core& core = this_core();
  core.require(!core.ub.pipe_open, Rule::kBufferUse, site, "only one TPipe may be alive");
  core.ub.pipe_open = true;
}

void reset_pipe(Site site) {
  Core& core = vector_core(site);
  retire_queues(core, site);
  // The history stays: new buffers reuse the memory, and Reset does not wait for the old ones.
  for (Buffer& buffer : core.ub.buffers) buffer.state = State::kReset;
  core.ub.reserved = 0;
  core.ub.live_buffers = 0;
}

void check_buffers_at_exit(Core& core) { retire_queues(core, {}); }

int make_buffer(uint32_t bytes, Site site) {
  return reserve(vector_core(site), bytes, State::kUsable, site);
}

int make_queue(Event filled, int depth, int buffers, uint32_t bytes, Site site) {
  Core& core = vector_core(site);
  core.require_range("the buffer count", buffers, 1, kMostBuffers, site);
  Queue queue{filled, static_cast<size_t>(depth), {}};
  for (int i = 0; i < buffers; ++i) {
    queue.buffers.push_back(reserve(core, bytes, State::kFree, site));
  }
  core.ub.queues.push_back(queue);
  size_t at_position = 0;
  for (const Queue& other : core.ub.queues) {
    if (!other.reset && other.filled.from == filled.from) at_position += other.buffers.size();
  }
  core.require(at_position <= kMostBuffersPerPosition, Rule::kCapacity, site,
               "more than 8 queue buffers at one position");
  return static_cast<int>(core.ub.queues.size()) - 1;
}

Local get_buffer(int buffer, Type type, Site site) {
  vector_core(site).require(buffer >= 0, Rule::kBufferUse, site, "the TBuf lacks its InitBuffer");
  return {buffer, 0, 0, type};
}

Local alloc_tensor(int queue_id, Type type, Site site) {
  Core& core = vector_core(site);
  Queue& queue = queue_at(core, queue_id, site);
  for (size_t tries = 0; tries < queue.buffers.size(); ++tries) {
    const int id = queue.buffers[queue.cursor];
    queue.cursor = (queue.cursor + 1) % queue.buffers.size();
    Buffer& buffer = buffer_at(core, id);
    if (buffer.state != State::kFree) continue;
    await_pending(core, buffer, reversed(queue.filled));
    buffer.state = State::kUsable;
    mark_undefined(core, buffer);
    return {id, ++buffer.lease, 0, type};
  }
  core.fail(Rule::kBufferUse, site, "the queue has no free buffer");
}

void enqueue(int queue_id, const Local& tensor, Site site) {
  Core& core = vector_core(site);
  Queue& queue = queue_at(core, queue_id, site);
  Buffer& buffer = buffer_in(core, queue, tensor, site);
  core.require(queue.waiting.size() < queue.depth, Rule::kBufferUse, site, "the queue is full");
  if (keeps_sync(core, site)) buffer.event_id = raise_queue_flag(core, queue.filled, site);
  buffer.state = State::kQueued;
  queue.waiting.push_back(tensor.buffer);
}

Local dequeue(int queue_id, Type type, Site site) {
  Core& core = vector_core(site);
  Queue& queue = queue_at(core, queue_id, site);
  core.require(!queue.waiting.empty(), Rule::kBufferUse, site, "the queue is empty");
  const int id = queue.waiting.front();
  queue.waiting.pop_front();
  Buffer& buffer = buffer_at(core, id);
  await_pending(core, buffer, queue.filled);
  buffer.state = State::kUsable;
  return {id, buffer.lease, 0, type};
}

void free_tensor(int queue_id, const Local& tensor, Site site) {
  Core& core = vector_core(site);
  const Queue& queue = queue_at(core, queue_id, site);
  Buffer& buffer = buffer_in(core, queue, tensor, site);
  buffer.event_id = raise_queue_flag(core, reversed(queue.filled), site);
  buffer.state = State::kFree;
}

void require_aligned(const Core& core, const Local& at, uint64_t boundary, Site site) {
  const uint64_t address = leased_buffer(core, at, site).address + at.offset;
  if (address % boundary == 0) return;
  core.fail(Rule::kAlignment, site,
            "UB address " + std::to_string(address) + " is not a multiple of " +
                std::to_string(boundary));
}

void require_defined(const Core& core, uint64_t address, uint64_t bytes, Site site) {
  core.require(std::memchr(&core.ub.undefined[address], 1, bytes) == nullptr, Rule::kUninitialized,
               site, "the data was never written, or was computed from bytes never written");
}

uint64_t touch(Core& core, const Instruction& by, Access access, const Local& at, uint64_t bytes) {
  const Buffer& buffer = leased_buffer(core, at, by.site);
  if (at.offset > buffer.bytes || bytes > buffer.bytes - at.offset) {
    core.fail(Rule::kBounds, by.site,
              std::to_string(bytes) + " bytes at offset " + std::to_string(at.offset) +
                  " pass the end of a UB buffer of " + std::to_string(buffer.bytes));
  }
  const uint64_t address = buffer.address + at.offset;
  for (uint64_t i = address / kBlock; i * kBlock < address + bytes; ++i) {
    BlockHistory& block = core.ub.history[i];
    if (block.writer != by.pipe || block.written != by.time) {
      require_after(core, by, access, block.writer, block.written, "write");
    }
    if (access == Access::kWrite) {
      record_write(core, by, block);
      continue;
    }
    block.unread_load = false;
    if (access == Access::kRead) block.read[index_of(by.pipe)] = by.time;
  }
  return address;
}

}  // namespace ascend_sim
