# Builds of the native core by hand, into the temporary folder $work. Other scripts source this one.
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
avx2="-mavx2 -mfma -mf16c"
declare -A flags=([portable]="" [avx2]=$avx2 [avx_vnni]="$avx2 -mavxvnni"
  [avx512_vnni]="$avx2 -mavx512f -mavx512bw -mavx512dq -mavx512vl -mavx512vnni")

build() { # the output, its levels beside the portable one, then the compiler and its flags
  local output=$work/$1 compile=("${@:3}" -std=c++17 -fPIC -ffp-contract=off -fvisibility=hidden) built=()
  local job jobs=()
  for level in portable $2; do
    # shellcheck disable=SC2086
    "${compile[@]}" ${flags[$level]} -DLB_LEVEL="$level" -DLB_LEVEL_"$level" -c csrc/kernels.cpp -o "$work/$level.o" &
    jobs+=($!)
    built+=("$work/$level.o" -DLB_HAS_"$level")
  done
  for job in "${jobs[@]}"; do wait "$job"; done
  "${compile[@]}" -shared csrc/api.cpp csrc/openmp.cpp "${built[@]}" -o "$output"
}
