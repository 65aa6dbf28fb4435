# The suite runs the targets on seeded damage with any compiler; tests/fuzz/run adds libFuzzer.
add_library(fuzz_targets OBJECT targets.cpp)
target_include_directories(fuzz_targets PUBLIC .)
target_link_libraries(fuzz_targets PUBLIC test_samples PRIVATE moemesh_io)

add_executable(fuzz_readers EXCLUDE_FROM_ALL main.cpp)
target_link_libraries(fuzz_readers PRIVATE fuzz_targets test_samples moemesh_models moemesh_io moemesh_core)
target_link_options(fuzz_readers PRIVATE -fsanitize=fuzzer)
set_target_properties(fuzz_readers PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR})
