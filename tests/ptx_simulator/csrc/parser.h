// Splits a PTX module into variables, functions and statements.
#pragma once

#include <cstdint>
#include <map>
#include <string>
#include <vector>

using Strings = std::vector<std::string>;

struct Variable {
  std::string name, space;
  size_t size = 0, alignment = 0;
  bool is_pointer = false;
  std::vector<uint8_t> initial_bytes;
};

struct Statement {
  std::string text, source_location;  // a label's text ends in a colon
};

struct Function {
  std::vector<Variable> results, parameters;
  std::vector<Statement> statements;
  int required_thread_count = 0, max_thread_count = 1024;
};

struct Module {
  std::vector<Variable> variables;
  std::map<std::string, Function> functions;
  int hardware_register_count = 0;  // from a comment "//registers N"
};

Module parse_module(const std::string& ptx);
Variable parse_variable(const std::string& declaration);
// Splits at the commas outside braces and parentheses, and drops whitespace.
Strings split_operands(const std::string& text);
// The elements of "{a,b}" or "(a,b)", or the operand itself.
Strings split_vector(const std::string& operand);
// In bytes, of a type such as "u32" or "bf16x2".
int get_type_size(const std::string& type);
// The bits of an integer or floating-point literal.
uint64_t parse_literal(const std::string& literal);
