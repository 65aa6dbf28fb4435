// consumer MODEL INPUT.npy OUTPUT.npy runs the model's first layer.
#include <moemesh/moemesh.h>

#include <iostream>

int main(int argc, char** argv) {
  if (argc != 4) return 2;
  try {
    const auto layer = moemesh::MoeLayer::load(argv[1]);
    moemesh::save_npy(argv[3], layer(moemesh::load_npy(argv[2])));
  } catch (const moemesh::FileError& error) {
    std::cerr << "FileError: " << error.what() << '\n';
    return 1;
  }
  return 0;
}
