#!/bin/sh
# Carries what `ptxas -v` says of each kernel into the program, for the contract's gate on limits.
#   keep COMPILER ARGS...      runs the compiler, and keeps the report beside the object file
#   collect OUT.cpp OBJECT...  writes those reports as a C++ string
mode=$1
shift
if [ "$mode" = keep ]; then
  for argument; do
    [ "$previous" = -o ] && report=$argument.ptxas
    previous=$argument
  done
  "$@" 2>"$report"
  status=$?
  grep -Ev '^ptxas info +: (Compil|Function prop|Used|[0-9]+ bytes gmem)|bytes stack frame' "$report" >&2
  exit $status
fi
out=$1
shift
{
  printf 'namespace lockstep {\nconst char* ptxas_report() { return R"report(\n'
  for object; do
    [ -f "$object.ptxas" ] && grep -E 'Compiling entry|bytes spill|: Used ' "$object.ptxas"
  done
  printf ')report"; }\n}\n'
} >"$out"
