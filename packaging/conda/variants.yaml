# rattler-build reads this file beside the recipe. For another Python, pass `--variant python=3.13`.
python: ["3.12"]
cxx_compiler: [gxx]
cxx_compiler_version: ["14"]
c_stdlib: [sysroot]
c_stdlib_version: ["2.28"]
