#include "parser.h"

#include <algorithm>
#include <sstream>

namespace {

bool contains(const std::string& text, const char* part) { return text.find(part) != std::string::npos; }

// Removes the first parenthesized list from `header`.
std::vector<Variable> take_parameter_list(std::string& header) {
  std::vector<Variable> variables;
  const size_t begin = header.find('('), end = header.find(')');
  if (begin == std::string::npos) return variables;
  std::istringstream list(header.substr(begin + 1, end - begin - 1));
  for (std::string declaration; std::getline(list, declaration, ',');)
    if (contains(declaration, ".param")) variables.push_back(parse_variable(declaration));
  header.replace(begin, end - begin + 1, " ");
  return variables;
}

Function& add_function(Module& module, std::string header) {
  Function function;
  header.erase(0, contains(header, ".entry") ? header.find(".entry") + 6 : header.find(".func") + 5);
  if (header[header.find_first_not_of(" \t")] == '(') function.results = take_parameter_list(header);
  function.parameters = take_parameter_list(header);
  std::istringstream words(header);
  std::string name;
  words >> name;
  for (std::string word; words >> word;) {
    if (word == ".reqntid") words >> function.required_thread_count;
    if (word == ".maxntid") words >> function.max_thread_count;
  }
  return module.functions[name] = function;
}

}  // namespace

Strings split_operands(const std::string& text) {
  Strings operands(1);
  int depth = 0;
  for (char character : text) {
    depth += (character == '{' || character == '(') - (character == '}' || character == ')');
    if (character == ',' && !depth) operands.emplace_back();
    else if (!std::isspace(character)) operands.back() += character;
  }
  return operands;
}

Strings split_vector(const std::string& operand) {
  if (operand == "()") return {};
  return operand[0] == '{' || operand[0] == '(' ? split_operands(operand.substr(1, operand.size() - 2))
                                                : Strings{operand};
}

int get_type_size(const std::string& type) {
  return std::stoi(type.substr(type.find_first_of("123468"))) / 8 * (type.ends_with("x2") ? 2 : 1);
}

uint64_t parse_literal(const std::string& literal) {
  const bool is_float = literal.size() > 2 && literal[0] == '0' && contains("fFdD", literal.substr(1, 1).c_str());
  return is_float ? std::stoull(literal.substr(2), nullptr, 16) : std::stoull(literal, nullptr, 0);
}

Variable parse_variable(const std::string& declaration) {
  Variable variable;
  const size_t equals = declaration.find('=');
  std::istringstream words(declaration.substr(0, equals));
  size_t element_size = 1, element_count = 1;
  for (std::string word; words >> word;) {
    if (word == ".align") words >> variable.alignment;
    else if (word == ".ptr") variable.is_pointer = true;
    else if (word[0] != '.') variable.name += word;
    else if (std::isdigit(word.back())) element_size = get_type_size(word);
    else if (variable.space.empty() && word != ".extern" && word != ".visible" && word != ".weak")
      variable.space = word;
  }
  if (const size_t bracket = variable.name.find('['); bracket != std::string::npos) {
    element_count = std::atoi(&variable.name[bracket + 1]);
    variable.name.resize(bracket);
  }
  variable.size = element_size * element_count;
  // After .ptr, .align describes the pointee.
  variable.alignment = variable.is_pointer ? element_size : std::max(variable.alignment, element_size);
  if (equals == std::string::npos) return variable;
  for (const auto& literal : split_vector(split_operands(declaration.substr(equals + 1))[0]))
    for (size_t byte = 0; byte < element_size; ++byte)
      variable.initial_bytes.push_back(parse_literal(literal) >> 8 * byte);
  return variable;
}

Module parse_module(const std::string& ptx) {
  Module module;
  Function* function = nullptr;
  int depth = 0;
  std::string location, pending;
  std::istringstream lines(ptx);
  for (std::string line; std::getline(lines, line);) {
    const size_t comment_start = std::min(line.find("//"), line.size());
    const std::string comment = line.substr(comment_start);
    line.resize(comment_start);
    line.erase(0, line.find_first_not_of(" \t"));
    const std::string first = line.substr(0, line.find_first_of(" \t"));
    if (comment.starts_with("//registers ")) module.hardware_register_count = std::stoi(comment.substr(12));
    if (first == ".section") break;
    if (first == ".loc") location = comment.substr(std::min<size_t>(3, comment.size()));
    if (first == ".loc" || first == ".file" || first == ".version" || first == ".target" || first == ".address_size")
      continue;

    for (char character : line + ' ') {
      if (pending.empty() && std::isspace(character)) continue;
      const auto is_header = [&] { return contains(pending, ".entry") || contains(pending, ".func"); };
      if (character == '{' && (function ? pending.empty() : is_header())) {
        if (!depth++) function = &add_function(module, pending);
      } else if (character == '}' && pending.empty()) {
        if (!--depth) function = nullptr;
      } else if (character == ';') {
        if (function && !pending.empty()) function->statements.push_back({pending, location});
        if (!function && !is_header()) module.variables.push_back(parse_variable(pending));
      } else if (character == ':' && function && !contains(pending, ".")) {
        function->statements.push_back({pending.substr(0, pending.find_first_of(" \t")) + ':', location});
      } else {
        pending += character;
        continue;
      }
      pending.clear();
    }
  }
  return module;
}
