// Decodes a kernel's statements into closures. An instruction or modifier that is not implemented is an error.
#pragma once

#include <memory>
#include <set>
#include <unordered_map>

#include "kernel.h"
#include "parser.h"
#include "values.h"

std::unique_ptr<Kernel> decode_kernel(const Module& module, const std::string& name);

// Maps each register index of `kernel` to a smaller one, such that temporaries share registers.
std::vector<int> allocate_registers(const Kernel& kernel);

[[noreturn]] inline void reject(const std::string& what) { throw std::runtime_error("unsupported PTX: " + what); }

class Decoder {
 public:
  // Registers are numbered in order of first use, then renumbered by `register_map` unless it is empty.
  Decoder(const Module& module, std::vector<int> register_map)
      : module_(module), register_map_(std::move(register_map)) {}
  std::unique_ptr<Kernel> decode_entry(const std::string& name);

 private:
  bool take_modifier(const std::string& name) { return modifiers_.erase(name); }
  // Returns the first of `names` that was present, or "".
  std::string take_any_modifier(std::initializer_list<const char*> names);
  int get_register(const std::string& operand);
  int add_source(const std::string& operand);
  int add_destination(const std::string& operand);
  // Returns the base register and the offset.
  std::pair<int, int64_t> add_address(const std::string& operand);
  // Returns the registers of a load's destinations or a store's sources.
  std::vector<int> add_values(const std::string& operand, bool is_load);
  std::array<int, 4> add_lanewise_sources();

  // `function` maps the raw bits of up to four sources to those of the destination.
  template <class Function>
  void emit_lanewise(Function function) {
    const int destination = add_destination(operands_[0]);
    instruction_.execute = [=, sources = add_lanewise_sources()](Warp& warp, uint32_t mask) {
      const Function compute = function;  // a copy that no store can alias
      Register* registers = warp.registers.data();
      uint64_t* result = registers[destination].data();
      const uint64_t *a = registers[sources[0]].data(), *b = registers[sources[1]].data(),
                     *c = registers[sources[2]].data(), *d = registers[sources[3]].data();
      if (mask == UINT32_MAX) {
#pragma GCC ivdep
        for (int lane = 0; lane < kWarpSize; ++lane) result[lane] = compute(a[lane], b[lane], c[lane], d[lane]);
        return;
      }
      for (; mask; mask &= mask - 1) {
        const int lane = std::countr_zero(mask);
        result[lane] = compute(a[lane], b[lane], c[lane], d[lane]);
      }
    };
  }

  // decoder.cpp
  uint64_t allocate_local(const Variable& variable);
  void decode_function(const std::string& name, bool is_entry);
  void decode_statement(const std::string& text, const std::string& source_location);
  void decode_call(const Statement& statement);
  void decode_instruction();
  // Each of these has a file of its own.
  void decode_integer();
  template <class T>
  void decode_integer_as();
  void decode_float();
  template <class Stored, class T>
  void decode_float_as();
  void decode_carry_arithmetic();
  void decode_comparison();
  void decode_conversion();
  void decode_move();
  void decode_collective();
  // decode_memory.cpp
  void decode_address_conversion();
  void decode_load_store();
  template <class T>
  void emit_load_store(const std::string& space, bool is_atomic);
  void decode_atomic();
  void decode_fence();
  void decode_matrix_move();
  void decode_memory_order();

  const Module& module_;
  const std::vector<int> register_map_;
  std::unique_ptr<Kernel> kernel_ = std::make_unique<Kernel>();
  std::unordered_map<std::string, int> registers_, labels_;
  std::unordered_map<std::string, uint64_t> symbols_;
  std::vector<std::pair<size_t, std::string>> branches_;  // instruction index and label
  int virtual_register_count_ = kSpecialCount;
  Strings callees_;
  std::string scope_;  // the name of the current function, or "" in the entry
  // The current statement.
  Instruction instruction_;
  std::string opcode_;
  Strings types_, operands_;
  std::set<std::string> modifiers_;
};
