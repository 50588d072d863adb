#include "bindings/bindings.h"
#include "session/vocabulary.h"
#include "text/tokenizer.h"
#include "text/unicode.h"
#include "text/utf8.h"

namespace omni::bindings {

void bind_text(py::module_ module) {
  using namespace py::literals;
  using Strings = std::vector<std::string>;

  py::class_<Tokenizer>(module, "Tokenizer")
      .def(py::init([](const Strings& tokens, const std::vector<int32_t>& types,
                       const Strings& merges, const std::string& splitter) {
             return Tokenizer(
                 {{tokens.begin(), tokens.end()}, types, {merges.begin(), merges.end()}, splitter});
           }),
           "tokens"_a, "types"_a, "merges"_a, "splitter"_a)
      .def("encode", &Tokenizer::encode, "text"_a, "special"_a = false)
      .def(
          "decode",
          [](const Tokenizer& self, const Tokens& tokens, bool skip_special) {
            return self.decode(tokens, skip_special);
          },
          "tokens"_a, "skip_special"_a = false)
      .def("token_bytes", [](const Tokenizer& self,
                             Token token) { return py::bytes(std::string(self.bytes(token))); })
      .def("find", &Tokenizer::find)
      .def("is_added", &Tokenizer::is_added)
      .def("is_special", &Tokenizer::is_special)
      .def("__len__", &Tokenizer::size);

  py::class_<Utf8Stream>(module, "Utf8Stream")
      .def(py::init())
      .def("push", &Utf8Stream::push)
      .def("finish", &Utf8Stream::finish);

  module.def("read_tokenizer", &read_tokenizer);
  module.def("is_valid_utf8", &is_valid_utf8);
  module.def("count_code_points", &count_code_points);
  module.def("to_nfc", [](std::string_view text) { return to_utf8(to_nfc(to_code_points(text))); });
  module.def("split_text", [](std::string_view text, std::string_view splitter) {
    return split_text(text, find_splitter(splitter));
  });
}

}  // namespace omni::bindings
