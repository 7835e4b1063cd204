# Builds of the native core by hand, into the temporary folder $work. Other scripts source this one.
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
avx2="-mavx2 -mfma -mf16c"
declare -A flags=([portable]="" [avx2]=$avx2 [avx_vnni]="$avx2 -mavxvnni"
  [avx512_vnni]="$avx2 -mavx512f -mavx512bw -mavx512dq -mavx512vl -mavx512vnni")
amx="-mamx-tile -mamx-int8" amx_level=avx512_vnni # The AMX level is part of that level's object.

build() { # the output, its levels beside the portable one, then the compiler and its flags
  local output=$work/$1 compile=("${@:3}" -std=c++17 -fPIC -ffp-contract=off -fvisibility=hidden) built=()
  local job jobs=()
  for level in portable $2; do
    local own=${flags[$level]}
    if [[ $level == "$amx_level" ]]; then own+=" $amx -DLB_AMX" built+=(-DLB_HAS_amx); fi
    # shellcheck disable=SC2086
    "${compile[@]}" $own -DLB_LEVEL="$level" -DLB_LEVEL_"$level" -c csrc/kernels.cpp -o "$work/$level.o" &
    jobs+=($!)
    built+=("$work/$level.o" -DLB_HAS_"$level")
  done
  for job in "${jobs[@]}"; do wait "$job"; done
  "${compile[@]}" -shared csrc/api.cpp csrc/openmp.cpp "${built[@]}" -o "$output"
}
