#include "lead/wire.h"

#include "api/op_type.h"

namespace moemesh::lead {
namespace {

using dist::Instructions;
using dist::Order;
using program::Node;
using program::Value;

enum class WorkKind : uint8_t { Compute, Copy, Move, Sum, Renumber, Exchange };

template <class Item>
void write_items(Order& order, std::span<const Item> items) {
  order << std::ssize(items);
  std::ranges::copy(std::as_bytes(items),
                    order.append(static_cast<int64_t>(items.size_bytes())).begin());
}

template <class Item>
std::vector<Item> read_items(Instructions& given) {
  const auto bytes = given.take(given.read<int64_t>() * static_cast<int64_t>(sizeof(Item)));
  std::vector<Item> items(bytes.size() / sizeof(Item));
  std::ranges::copy(bytes, std::as_writable_bytes(std::span(items)).begin());
  return items;
}

void write_values(Order& order, const std::vector<Value>& values) {
  order << values.size();
  for (const Value& value : values) {
    order << value.buffer;
    if (!value.defined()) continue;
    write_dims(order << value.offset << value.storage, value.shape);
    write_dims(order, value.strides);
  }
}

std::vector<Value> read_values(Instructions& given) {
  std::vector<Value> values(given.read<size_t>());
  for (Value& value : values) {
    value.buffer = given.read<int>();
    if (!value.defined()) continue;
    value.offset = given.read<int64_t>();
    value.storage = given.read<Storage>();
    value.shape = read_dims(given);
    value.strides = read_dims(given);
  }
  return values;
}

void write_work(Order& order, const Node& node) {
  if (const auto* compute = std::get_if<program::Compute>(&node.work)) {
    write_dims(order << WorkKind::Compute << compute->op << compute->arithmetic,
               compute->attributes);
  } else if (const auto* move = std::get_if<program::Move>(&node.work)) {
    write_items<program::Move::Run>(order << WorkKind::Move, move->runs);
  } else if (const auto* renumber = std::get_if<program::Renumber>(&node.work)) {
    order << WorkKind::Renumber << *renumber;
  } else if (const auto* exchange = std::get_if<program::Exchange>(&node.work)) {
    write_items<int>(order << WorkKind::Exchange, exchange->to);
    write_items<int>(order, exchange->from);
  } else {
    order << (std::holds_alternative<program::Sum>(node.work) ? WorkKind::Sum : WorkKind::Copy);
  }
}

void read_work(Instructions& given, Node& node) {
  const auto kind = given.read<WorkKind>();
  if (kind == WorkKind::Compute) {
    const auto op = given.read<int>();
    const auto arithmetic = given.read<Arithmetic>();
    node.name = api::op_types().at(op).name;
    node.work = program::Compute{op, read_dims(given), arithmetic};
  }
  if (kind == WorkKind::Move) node.work = program::Move{read_items<program::Move::Run>(given)};
  if (kind == WorkKind::Sum) node.work = program::Sum{};
  if (kind == WorkKind::Renumber) node.work = given.read<program::Renumber>();
  if (kind == WorkKind::Exchange)
    node.work = program::Exchange{read_items<int>(given), read_items<int>(given)};
}

}  // namespace

void write_dims(Order& order, std::span<const int64_t> dims) { write_items(order, dims); }

Shape read_dims(Instructions& given) { return read_items<int64_t>(given); }

void write_program(Order& order, const program::Program& part) {
  order << part.buffers.size() << part.nodes.size();
  for (const program::Buffer& buffer : part.buffers)
    order << buffer.kind << buffer.end << buffer.slice;
  write_items<int>(order, part.given);
  for (const Node& node : part.nodes) {
    write_work(order << node.slice, node);
    write_values(order, node.inputs);
    write_values(order, node.outputs);
  }
}

program::Program read_program(Instructions& given) {
  program::Program part;
  part.buffers.resize(given.read<size_t>());
  part.nodes.resize(given.read<size_t>(), {"slices", program::Copy{}, {}, {}, /*is_staged=*/true});
  for (program::Buffer& buffer : part.buffers) {
    buffer.kind = given.read<program::Buffer::Kind>();
    buffer.end = given.read<int64_t>();
    buffer.slice = given.read<int>();
    buffer.shape = {buffer.end};
    buffer.dtype = DType::UInt8;
  }
  part.given = read_items<int>(given);
  for (Node& node : part.nodes) {
    node.slice = given.read<int>();
    read_work(given, node);
    node.inputs = read_values(given);
    node.outputs = read_values(given);
  }
  return part;
}

}  // namespace moemesh::lead
