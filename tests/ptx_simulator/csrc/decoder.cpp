// Operands, functions and control flow.
#include "decoder.h"

#include <algorithm>
#include <sstream>
#include <utility>

namespace {

size_t round_up(size_t value, size_t multiple) { return (value + multiple - 1) / multiple * multiple; }

}  // namespace

std::string Decoder::take_any_modifier(std::initializer_list<const char*> names) {
  for (const char* name : names)
    if (take_modifier(name)) return name;
  return "";
}

int Decoder::get_register(const std::string& operand) {
  const auto symbol = symbols_.find(operand);
  const bool is_literal = std::isdigit(operand[0]) || operand[0] == '-',
             is_constant = is_literal || symbol != symbols_.end();
  const uint64_t value = is_literal ? parse_literal(operand) : is_constant ? symbol->second : 0;
  auto entry = registers_.find(operand);  // special registers have no scope
  bool is_new = false;
  if (entry == registers_.end())
    std::tie(entry, is_new) = registers_.try_emplace(is_constant ? '=' + std::to_string(value) : scope_ + ':' + operand,
                                                     virtual_register_count_);
  const int index = register_map_.empty() ? entry->second : register_map_.at(entry->second);
  if (!is_new) return index;
  ++virtual_register_count_;
  kernel_->register_count = std::max(kernel_->register_count, index + 1);
  const bool is_special =
      operand[0] == '%' && !std::isdigit(operand.back()) && operand != "%temp" && !operand.starts_with("%SP");
  if (is_constant) kernel_->constants.emplace_back(index, value);
  else if (is_special || operand.find_first_of("!|+{") != std::string::npos) reject("operand " + operand);
  return index;
}

int Decoder::add_source(const std::string& operand) { return instruction_.sources.emplace_back(get_register(operand)); }

int Decoder::add_destination(const std::string& operand) {
  return instruction_.destinations.emplace_back(get_register(operand));
}

std::pair<int, int64_t> Decoder::add_address(const std::string& operand) {
  const std::string address = operand.substr(1, operand.size() - 2);
  const size_t plus = address.find('+');
  return {add_source(address.substr(0, plus)),
          plus == std::string::npos ? 0 : std::stoll(address.substr(plus + 1), nullptr, 0)};
}

std::vector<int> Decoder::add_values(const std::string& operand, bool is_load) {
  std::vector<int> values;
  for (const auto& value : split_vector(operand))
    values.push_back(is_load ? add_destination(value) : add_source(value));
  return values;
}

std::array<int, 4> Decoder::add_lanewise_sources() {
  std::array<int, 4> sources{};
  for (size_t index = 1; index < operands_.size(); ++index) sources.at(index - 1) = add_source(operands_[index]);
  return sources;
}

// Every function has one static frame in local memory, so recursion is not supported.
uint64_t Decoder::allocate_local(const Variable& variable) {
  const size_t offset = round_up(kernel_->local_bytes, std::max<size_t>(variable.alignment, 8));
  kernel_->local_bytes = round_up(offset + variable.size, 8);
  return symbols_[variable.name] = variable.space == ".param" ? kLocalWindow | offset : offset;
}

void Decoder::decode_instruction() {
  const bool is_barrier = opcode_ == "bar" || opcode_ == "barrier",
             is_warp_barrier = is_barrier && take_modifier("warp");
  if (opcode_ == "bra") {
    take_modifier("uni"), instruction_.kind = Kind::kBranch;
    branches_.emplace_back(kernel_->instructions.size(), operands_[0]);
  } else if (opcode_ == "ret" && !scope_.empty()) {
    instruction_.kind = Kind::kReturn, add_source("return_address");
  } else if (opcode_ == "ret" || opcode_ == "exit") {
    instruction_.kind = Kind::kExit;
  } else if (opcode_ == "trap") {
    instruction_.execute = [](Warp&, uint32_t) { throw std::runtime_error("trap"); };
  } else if (is_warp_barrier || opcode_ == "griddepcontrol" || opcode_ == "createpolicy" || opcode_ == "prefetch") {
    modifiers_.clear(), instruction_.execute = [](Warp&, uint32_t) {};
    if (is_warp_barrier) instruction_.kind = Kind::kWarpCollective;
  } else if (is_barrier && operands_ == Strings{"0"}) {
    take_modifier("sync"), take_modifier("aligned"), take_modifier("cta"), instruction_.kind = Kind::kBarrier;
  } else if (opcode_ == "fence" || opcode_ == "membar") decode_fence();
  else if (types_.empty()) reject("opcode");
  else if (modifiers_.contains("cc") || opcode_ == "addc" || opcode_ == "subc" || opcode_ == "madc")
    decode_carry_arithmetic();
  else if (opcode_ == "mov") decode_move();
  else if (opcode_ == "cvta") decode_address_conversion();
  else if (opcode_ == "cvt") decode_conversion();
  else if (opcode_ == "ld" || opcode_ == "st") decode_load_store();
  else if (opcode_ == "atom" || opcode_ == "red") decode_atomic();
  else if (opcode_ == "ldmatrix" || opcode_ == "stmatrix") decode_matrix_move();
  else if (opcode_ == "shfl" || opcode_ == "redux" || opcode_ == "vote") decode_collective();
  else if (opcode_ == "selp") emit_lanewise([](uint64_t a, uint64_t b, uint64_t c, uint64_t) { return c & 1 ? a : b; });
  else if (opcode_ == "setp") decode_comparison();
  else if (visit_integer_type(types_[0], [](auto) {})) decode_integer();
  else decode_float();
  if (!modifiers_.empty()) reject("modifier ." + *modifiers_.begin());
}

void Decoder::decode_statement(const std::string& text, const std::string& source_location) {
  instruction_ = {.text = text, .source_location = source_location};
  std::istringstream words(text);
  std::string mnemonic, rest;
  words >> mnemonic;
  if (mnemonic[0] == '@') {
    instruction_.is_guard_negated = mnemonic[1] == '!';
    instruction_.guard = get_register(mnemonic.substr(1 + instruction_.is_guard_negated));
    words >> mnemonic;
  }
  std::getline(words, rest);
  operands_ = split_operands(rest), types_.clear(), modifiers_.clear();
  std::istringstream parts(mnemonic);
  std::getline(parts, opcode_, '.');
  for (std::string part; std::getline(parts, part, '.');) {
    if (visit_integer_type(part, [](auto) {}) || visit_float_type(part, [](auto, auto) {})) types_.push_back(part);
    else modifiers_.insert(part);
  }
  decode_instruction();
  kernel_->instructions.push_back(std::move(instruction_));
}

// A call becomes copies into the callee's frame, a branch, and copies of the results out of it.
void Decoder::decode_call(const Statement& statement) {
  const Strings operands = split_operands(statement.text.substr(statement.text.find_first_of(" \t")));
  const bool has_results = operands[0][0] == '(';
  const std::string& name = operands.at(has_results);
  const auto emit = [&](const std::string& text) { decode_statement(text, statement.source_location); };
  if (!module_.functions.contains(name)) {  // such as __assertfail, which only a failing thread calls
    emit("trap");
    kernel_->instructions.back().text = statement.text;
    return;
  }
  if (name == scope_) reject("recursion");
  const Function& callee = module_.functions.at(name);
  if (std::ranges::count(callees_, name) == 0) {
    callees_.push_back(name);
    for (const auto* variables : {&callee.results, &callee.parameters})
      for (const Variable& variable : *variables) symbols_[name + ':' + variable.name] = allocate_local(variable);
  }
  const auto copy = [&](const std::string& target, const std::string& source, size_t size) {
    for (size_t offset = 0; offset < size; offset += 8) {
      emit("ld.param.b64 copied, [" + source + '+' + std::to_string(offset) + ']');
      emit("st.param.b64 [" + target + '+' + std::to_string(offset) + "], copied");
    }
  };
  const Strings arguments = operands.size() > 1u + has_results ? split_vector(operands.back()) : Strings{};
  for (size_t index = 0; const Variable& parameter : callee.parameters)
    copy(name + ':' + parameter.name, arguments.at(index++), parameter.size);
  const std::string caller = std::exchange(scope_, name);
  emit("mov.b32 return_address, " + std::to_string(kernel_->instructions.size() + 2));
  scope_ = caller;
  emit("bra " + name);
  for (size_t index = 0; const Variable& result : callee.results)
    copy(split_vector(operands[0]).at(index++), name + ':' + result.name, result.size);
}

void Decoder::decode_function(const std::string& name, bool is_entry) {
  const Function& function = module_.functions.at(name);
  scope_ = is_entry ? "" : name;
  labels_[name] = kernel_->instructions.size();
  if (!is_entry)
    for (const auto* variables : {&function.results, &function.parameters})
      for (const Variable& variable : *variables) symbols_[variable.name] = symbols_.at(name + ':' + variable.name);
  for (const Statement& statement : function.statements) {
    const std::string& text = statement.text;
    try {
      if (text.ends_with(':')) labels_[text.substr(0, text.size() - 1)] = kernel_->instructions.size();
      else if (text.starts_with(".local") || text.starts_with(".param")) allocate_local(parse_variable(text));
      else if (text.starts_with("call")) decode_call(statement);
      else if (!text.starts_with(".reg") && !text.starts_with(".pragma"))
        decode_statement(text, statement.source_location);
    } catch (const std::exception& error) {
      throw std::runtime_error(std::string(error.what()) + " in: " + text);
    }
  }
  decode_statement("trap", "the end of " + name);
}

std::unique_ptr<Kernel> Decoder::decode_entry(const std::string& name) {
  if (!module_.functions.contains(name)) throw std::runtime_error("the module has no kernel named " + name);
  const Function& entry = module_.functions.at(name);
  kernel_->name = name;
  kernel_->hardware_register_count = module_.hardware_register_count;
  kernel_->required_thread_count = entry.required_thread_count, kernel_->max_thread_count = entry.max_thread_count;
  for (int index = 0; const char* prefix : {"%tid.", "%ntid.", "%ctaid.", "%nctaid."})
    for (char axis : {'x', 'y', 'z'}) registers_[std::string(prefix) + axis] = index++;
  registers_["%laneid"] = kLaneIndex;

  for (const Variable& variable : module_.variables) {
    if (variable.space == ".shared") {
      if (variable.size) reject("static shared memory");
      symbols_[variable.name] = 0;
    } else {
      auto& bytes = kernel_->global_arrays.emplace_back(variable.initial_bytes);
      bytes.resize(variable.size);
      symbols_[variable.name] = reinterpret_cast<uint64_t>(bytes.data());
    }
  }
  for (const Variable& parameter : entry.parameters) {
    const size_t offset = round_up(kernel_->parameter_bytes, parameter.alignment);
    kernel_->parameters.push_back({offset, parameter.size, parameter.is_pointer});
    kernel_->parameter_bytes = offset + parameter.size;
    symbols_[parameter.name] = kParameterWindow | offset;
  }

  decode_function(name, true);
  for (size_t index = 0; index < callees_.size(); ++index) decode_function(std::string(callees_[index]), false);
  for (const auto& [index, label] : branches_) kernel_->instructions[index].target = labels_.at(label);
  return std::move(kernel_);
}

// The closures capture register indices, so the kernel is decoded again once its registers are allocated.
std::unique_ptr<Kernel> decode_kernel(const Module& module, const std::string& name) {
  return Decoder(module, allocate_registers(*Decoder(module, {}).decode_entry(name))).decode_entry(name);
}
