# Sourced by the scripts beside it: the table in operators.txt.
# shellcheck shell=bash
operator_table=$(grep -v '^#' "$(dirname "${BASH_SOURCE[0]}")/operators.txt" | sed 's/ *| */|/g')

operator_names() { cut -d '|' -f 1 <<<"$operator_table" | awk '!seen[$0]++'; }

# operator_rows OPERATOR: its rows, as "types|check|dtypes|layers". Fails if it has none.
operator_rows() {
  cut -d '|' -f 1 <<<"$operator_table" | grep -qxF -e "$1" || {
    echo "error: operators.txt has no operator '$1'" >&2
    return 1
  }
  sed -n "s/^$1|//p" <<<"$operator_table"
}

# The toolkit looks for a kernel under its operator's name in snake case.
kernel_of() { sed 's/\B[A-Z]/_&/g; s/.*/op_kernel\/\L&.cpp/' <<<"$1"; }
