# Sourced by report.sh: runs each step under a time limit, and keeps report.txt up to date, so that
# the file is worth sending even if the machine goes down.
# shellcheck shell=bash
verdicts=()
failures=0

# begin_report FOLDER: sets $work to an empty folder in it.
begin_report() {
  report_file=$1/report.txt
  work=$1/report
  rm -rf "$work" && mkdir -p "$work/logs" && : >"$work/details" || return
  ulimit -c 0
  trap interrupt_report INT TERM HUP
}

interrupt_report() {
  local pid
  for pid in $(jobs -p); do kill -KILL -- "-$pid" "$pid" 2>/dev/null; done
  echo "Interrupted. $report_file has what ran so far."
  exit 130
}

write_report() {
  printf '%s\n' "#### Summary" ${verdicts[@]+"${verdicts[@]}"} "$1" | cat - "$work/details" >"$work/next"
  mv "$work/next" "$report_file"
}

end_report() {
  write_report "The report is complete. Failures: $failures"
  printf '\nFailures: %s. Whatever the number, please send us %s\n' "$failures" "$report_file"
  ((failures == 0))
}

# record VERDICT TEXT
record() {
  local line
  printf -v line '%-8s%s' "$1" "$2"
  verdicts+=("$line")
  echo "$line"
  [[ $1 != FAILED ]] || ((++failures))
}

# excerpt LINES FILE: that many from each end, and as many errors from between them.
excerpt() {
  awk -v keep="$1" 'NR == FNR { total = NR; next }
    FNR <= keep || FNR > total - keep || (tolower($0) ~ /error/ && errors++ < keep) {
      if (skipped) print "[" skipped " lines left out]"
      skipped = 0
      print substr($0, 1, 1000)
      next
    }
    { ++skipped }' "$2" "$2"
}

# Their names can tell whose machine this is.
without_own_folders() {
  local text
  text=$(cat)
  text=${text//"$PWD/"/ascend/}
  printf '%s\n' "${text//"${HOME:-~}/"/\~/}"
}

# step LABEL SECONDS COMMAND...: sets $step_log and $step_timed_out, and returns the status.
# Lines of its output that begin with "time: " are repeated in the summary.
step() {
  local label=$1 limit=$2 began=$SECONDS status=0 lines=200
  shift 2
  step_log=$work/logs/${#verdicts[@]}
  step_timed_out=false
  write_report "The report ends early, during: $label"
  timeout --kill-after=10 "$limit" "$@" >"$step_log" 2>&1 </dev/null &
  wait $! 2>/dev/null || status=$?
  # `timeout` leads a process group, so this ends any child that has outlived it.
  kill -KILL -- "-$!" 2>/dev/null
  if ((status == 124 || (status == 137 && SECONDS - began >= limit))); then step_timed_out=true; fi
  if ((status == 0)); then
    lines=40
    record ok "$label$(awk 'sub(/^time: /, "") { printf "%s %s", n++ ? ";" : ":", $0 }' "$step_log")"
  elif $step_timed_out; then
    record FAILED "$label: no end after $limit s"
  elif ((status > 128 && status < 160)); then
    record FAILED "$label: killed by SIG$(kill -l "$status")"
  else
    record FAILED "$label: status $status"
  fi
  {
    printf '\n#### %s (%s s)\n$ %s\n' "${verdicts[-1]}" $((SECONDS - began)) "$*"
    excerpt "$lines" "$step_log"
  } | without_own_folders >>"$work/details"
  return "$status"
}
