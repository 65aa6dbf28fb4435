#include "c_api/recorder.h"

#include <algorithm>

#include "core/indirect.h"
#include "core/views.h"
#include "lead/runs.h"

struct moemesh_program {
  moemesh::Program program;
};

namespace moemesh::c_api {

RecordedArguments::RecordedArguments(const char* function, moemesh_recorder& recorder)
    : Arguments(function, /*takes_spread=*/true), recorder_(recorder) {
  if (!recorder.builder) fail("{}: the recorder has finished", function);
}

Tensor RecordedArguments::tensor(const char* name, const moemesh_array* array) const {
  return recorder_.placeholders.contains(array) ? placeholder(name, array)
                                                : Arguments::tensor(name, array);
}

const Tensor& RecordedArguments::placeholder(const char* name, const moemesh_array* array) const {
  const auto found = recorder_.placeholders.find(array);
  if (found != recorder_.placeholders.end()) return found->second.tensor;
  fail("{}: {} must be a placeholder of this recorder", function(), name);
}

Tensor RecordedArguments::target(const char* name, const moemesh_array** place) const {
  return required(name, place) == nullptr ? Tensor() : placeholder(name, *place);
}

void RecordedArguments::give(const Tensor& result, const moemesh_array** place) const {
  if (*place != nullptr) return;
  const auto ndim =
      static_cast<int32_t>(within("a result's dims", result.ndim(), 0, MOEMESH_MOST_DIMS));
  auto array = std::make_unique<moemesh_array>(
      moemesh_array{nullptr, static_cast<moemesh_dtype>(result.dtype()), ndim, {}, {}});
  std::ranges::copy(result.shape(), array->shape);
  std::ranges::copy(result.byte_strides(), array->strides);
  const moemesh_array* address = array.get();
  recorder_.placeholders[address] = {std::move(array), result};
  *place = address;
}

namespace {

Tensor view_inside(const Tensor& whole, int64_t offset, const Tensor& like) {
  const auto [first, last] = spanned_bytes(whole);
  const auto [begin, end] = spanned_bytes(like);
  if (like.dtype() != whole.dtype() || offset < first - begin || offset > last - end) {
    fail("recorder_view: {} with byte strides {} at offset {} is no part of {}", describe(like),
         shape_text(like.byte_strides()), offset, describe(whole));
  }
  return Indirect::at(
      Indirect::address_of(whole) + offset,
      Tensor::view(nullptr, like.shape(), like.dtype(), like.byte_strides(), whole.owner()));
}

moemesh_sharing prepare(const Program& program, std::span<const Tensor> arguments) {
  if (const std::optional<lead::Summary> cost = lead::prepare(program, arguments)) {
    return {cost->reductions, cost->gathers, cost->unshared_ops, cost->weight_bytes,
            std::ranges::max(cost->weight_bytes_of_slices)};
  }
  program.prepare(arguments);
  return {};
}

template <class Use>
moemesh_status use_program(moemesh_context* context, const char* function,
                           const moemesh_program* program, const moemesh_argument* arguments,
                           int64_t count, const Use& use) {
  return run_in(context, [&] {
    // Its room serves this thread's next run.
    thread_local std::vector<Tensor> spare;
    std::vector<Tensor> tensors = std::move(spare);
    const Arguments read(function, /*takes_spread=*/true);
    if (read.within("count", count, 0, INT32_MAX) > 0) read.required("arguments", arguments);
    for (const auto& [array, weights] : std::span(arguments, count)) {
      tensors.push_back(weights != nullptr ? read.tensor("an argument", weights)
                                           : read.tensor("an argument", array));
    }
    use(read.required("program", program).program, tensors);
    tensors.clear();
    spare = std::move(tensors);
  });
}

}  // namespace
}  // namespace moemesh::c_api

using moemesh::c_api::RecordedArguments;

moemesh_status moemesh_recorder_create(const moemesh_context* context,
                                       moemesh_recorder** recorder) {
  return moemesh::c_api::run([&] {
    auto*& result = moemesh::c_api::Arguments("recorder_create").result("recorder", recorder);
    auto made = std::make_unique<moemesh_recorder>();
    if (context != nullptr) made->context = {context->context, nullptr, nullptr};
    made->builder = std::make_unique<moemesh::api::ProgramBuilder>();
    result = made.release();
  });
}

moemesh_status moemesh_recorder_argument(moemesh_recorder* recorder, const moemesh_array* like,
                                         const moemesh_array** argument) {
  return moemesh::c_api::record(recorder, "recorder_argument", [&](const RecordedArguments& read) {
    read.result("argument", argument);
    read.give(recorder->builder->argument(read.outline("like", like)), argument);
  });
}

moemesh_status moemesh_recorder_weights_argument(moemesh_recorder* recorder,
                                                 const moemesh_weights* like,
                                                 moemesh_weights** argument) {
  return moemesh::c_api::record(
      recorder, "recorder_weights_argument", [&](const RecordedArguments& read) {
        auto*& result = read.result("argument", argument);
        result = new moemesh_weights{recorder->builder->argument(read.outline("like", like))};
      });
}

moemesh_status moemesh_recorder_temporary(moemesh_recorder* recorder, const moemesh_array* like,
                                          const moemesh_array** temporary) {
  return moemesh::c_api::record(recorder, "recorder_temporary", [&](const RecordedArguments& read) {
    read.result("temporary", temporary);
    const moemesh::Tensor outline = read.outline("like", like);
    read.give(recorder->builder->recorder().made(outline.shape(), outline.dtype(), {}), temporary);
  });
}

moemesh_status moemesh_recorder_view(moemesh_recorder* recorder, const moemesh_array* whole,
                                     int64_t offset, const moemesh_array* like,
                                     const moemesh_array** view) {
  return moemesh::c_api::record(recorder, "recorder_view", [&](const RecordedArguments& read) {
    read.result("view", view);
    read.give(moemesh::c_api::view_inside(read.placeholder("whole", whole), offset,
                                          read.outline("like", like)),
              view);
  });
}

moemesh_status moemesh_recorder_weights(moemesh_recorder* recorder,
                                        const moemesh_array* placeholder,
                                        moemesh_weights** weights) {
  return moemesh::c_api::record(recorder, "recorder_weights", [&](const RecordedArguments& read) {
    auto*& result = read.result("weights", weights);
    result = new moemesh_weights{read.placeholder("placeholder", placeholder)};
  });
}

moemesh_status moemesh_recorder_finish(moemesh_recorder* recorder, moemesh_program** program) {
  return moemesh::c_api::record(recorder, "recorder_finish", [&](const RecordedArguments& read) {
    auto*& result = read.result("program", program);
    const auto builder = std::move(recorder->builder);
    result = new moemesh_program{builder->finish({})};
  });
}

void moemesh_recorder_free(moemesh_recorder* recorder) { delete recorder; }

moemesh_status moemesh_program_run(moemesh_context* context, const moemesh_program* program,
                                   const moemesh_argument* arguments, int64_t count) {
  return moemesh::c_api::use_program(context, "program_run", program, arguments, count,
                                     [](const moemesh::Program& known, const auto& tensors) {
                                       if (!moemesh::lead::run(known, tensors)) known(tensors);
                                     });
}

moemesh_status moemesh_program_prepare(moemesh_context* context, const moemesh_program* program,
                                       const moemesh_argument* arguments, int64_t count) {
  return moemesh::c_api::use_program(context, "program_prepare", program, arguments, count,
                                     moemesh::c_api::prepare);
}

moemesh_status moemesh_program_share(moemesh_context* context, const moemesh_program* program,
                                     const moemesh_argument* arguments, int64_t count,
                                     moemesh_sharing* sharing) {
  return moemesh::c_api::use_program(
      context, "program_share", program, arguments, count,
      [&](const moemesh::Program& known, const auto& tensors) {
        moemesh::c_api::Arguments("program_share").required("sharing", sharing) =
            moemesh::c_api::prepare(known, tensors);
      });
}

void moemesh_program_free(moemesh_program* program) { delete program; }
