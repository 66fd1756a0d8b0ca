// The Python module mlxcel.backends.cpu._native. ../_native.pyi lists its signatures.
#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/shared_ptr.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include "dispatch.h"
#include "program.h"

namespace nb = nanobind;
using namespace mlxcel;
using namespace nb::literals;

namespace {

template <class T, size_t Dimensions>
using Array = nb::ndarray<T, nb::ndim<Dimensions>, nb::c_contig, nb::device::cpu>;
using Ints = Array<const int32_t, 1>;

void write_rows(Matrix& matrix, int first_row, Array<const uint8_t, 2> rows, int threads) {
  nb::gil_scoped_release release;
  matrix.write(Team(threads), first_row, rows.data(), rows.size());
}

void record_linear(Program& program, std::vector<std::shared_ptr<Matrix>> parts,
                   Activation activation, bool gated, View x, std::optional<View> add, View out) {
  program.linear({std::move(parts), activation, gated}, x, add ? &*add : nullptr, out);
}

void run(Program& program, Ints tokens, Ints positions, Ints offsets, Ints cached,
         Array<const int32_t, 2> pages, Ints outputs,
         std::optional<Array<const float, 2>> embeddings, Array<float, 2> result) {
  if (positions.size() != tokens.size() || offsets.size() != cached.size() + 1 ||
      pages.shape(0) != cached.size() || (embeddings && embeddings->shape(0) != tokens.size())) {
    throw std::invalid_argument("the step's arrays disagree in length");
  }
  const Step step{int(tokens.size()),
                  int(cached.size()),
                  int(outputs.size()),
                  int(pages.shape(1)),
                  tokens.data(),
                  positions.data(),
                  offsets.data(),
                  cached.data(),
                  pages.data(),
                  outputs.data(),
                  embeddings ? embeddings->data() : nullptr,
                  embeddings ? int(embeddings->shape(1)) : 0};
  nb::gil_scoped_release release;
  program.run(step, result.data(), result.size());
}

}  // namespace

NB_MODULE(_native, m) {
  nb::set_leak_warnings(false);  // a model may still be loaded when the interpreter exits

  m.attr("PAGE_TOKENS") = kPageTokens;
  m.attr("MAX_HEAD_DIM") = kMaxHeadDim;
  m.attr("MAX_THREADS") = Team::kMaxThreads;
  m.def("instruction_sets", &instruction_sets);

  nb::enum_<Activation>(m, "Activation")
      .value("none", Activation::None)
      .value("silu", Activation::Silu)
      .value("gelu_tanh", Activation::GeluTanh);

  nb::class_<Arena>(m, "Arena").def(nb::init<>());

  nb::class_<Matrix>(m, "Matrix")
      .def(nb::init<Arena&, const std::string&, int, int, int, std::vector<float>>())
      .def_static("size_of", &Matrix::size_of)
      .def("write", &write_rows)
      .def_ro("rows", &Matrix::rows)
      .def_ro("columns", &Matrix::columns);

  nb::class_<KvCache>(m, "KvCache")
      .def(nb::init<int, int, int>())
      .def_ro("heads", &KvCache::heads)
      .def_ro("head_dim", &KvCache::head_dim);

  nb::class_<View>(m, "View").def(
      "__init__", [](View* self, int buffer, int stride, int start, int width, bool per_output) {
        new (self) View{buffer, stride, start, width, per_output};
      });

  nb::class_<Program>(m, "Program")
      .def(nb::init<const std::string&, int>())
      .def("embed", &Program::embed)
      .def("given", &Program::given)
      .def("linear", &record_linear, "parts"_a, "activation"_a, "gated"_a, "x"_a, "add"_a.none(),
           "out"_a)
      .def("rms_norm", &Program::rms_norm)
      .def("rope", &Program::rope)
      .def("attend", &Program::attend)
      .def("take", &Program::take)
      .def("run", &run, "tokens"_a, "positions"_a, "offsets"_a, "cached"_a, "pages"_a, "outputs"_a,
           "embeddings"_a.none(), "result"_a.noconvert());
}
