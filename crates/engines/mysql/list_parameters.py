"""Writes parameters.tsv, next to this file, by asking each server about its parameters.

    python3 list_parameters.py mysql-8.0=PROGRAM mysql-8.4=PROGRAM

PROGRAM is the path of a mysqld, with its mysql client beside it. One release stands for all those of its definition,
though an older one may not know every name.
"""

import os
import re
import shutil
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

LEFT_OUT = [
    r"port|socket|bind_address|admin_.*|mysqlx.*|skip_(networking|name_resolve)",  # The driver sets up listening.
    r"(data|base|plugin_)dir|(pid|init)_file|.*tmpdir|log_error",  # The driver lays out the files.
    r"innodb_(.*_dirs?|.*data_file_path|undo_directory|directories)",  # The data has to stay on its volume.
    r"innodb_(read_only|force_recovery)",  # A replica has to be able to write.
    r"server_(id|id_bits|uuid)|report_.*",  # A replica's identity follows its pod.
    r"gtid_.*|enforce_gtid_consistency|log_(replica|slave)_updates",  # A failover compares the replicas' GTIDs.
    r"log_bin(?!_trust_function_creators).*|binlog_(format|error_action|order_commits)",  # Replicas need the binlog.
    r"sync_(binlog|relay_log)|innodb_flush_log_at_trx_commit|rpl_semi_sync_.*",  # An acknowledged write must last.
    r"(super_)?read_only|offline_mode",  # The driver decides who takes writes.
    r"relay_log.*|.*_info_repository|skip_(replica|slave)_start",  # The driver runs replication.
    r"(replica|slave)_(net_timeout|skip_errors|preserve_commit_order)",  # Replicas must notice a loss, and not diverge.
    r"persisted_globals_load",  # What SET PERSIST left would override the file.
    r"ssl_(ca|cert|key)|auto_generate_certs",  # TLS is set up for the whole Component.
    r"clone_(valid_donor_list|ssl_.*)",  # The driver chooses the donor.
    r"version|innodb_ft_aux_table",  # The option does not set the variable of the same name.
]
# Of the options that are no variables, those that are settings. The rest are commands, or change replication.
OPTIONS = r"default_time_zone|mysql_native_password|performance_schema_(instrument|consumer_.*)|innodb_status_file"
# The data folder is made for these.
IMMUTABLE = {"lower_case_table_names", "innodb_page_size"}
# SET GLOBAL takes the present value, but cannot turn it on or off.
STATIC = {"innodb_doublewrite"}
# Not CUE's bool, which takes yes: the server would read that as OFF.
SWITCH = '=~#"^(?i)(ON|OFF|TRUE|FALSE|1|0)$"#'
# Choices that the file takes and SET GLOBAL does not.
AT_START = {"event_scheduler": ["DISABLED"]}
# Any integer takes K, M or G, but a message that speaks of bytes would mislead for these.
NO_AMOUNT = r".*(timeout|_time|seconds|delay|interval|connections|threads|retries|count)(_.*)?"
MOST_CHOICES = 16
# Without the first, the machine's own my.cnf would count.
FLAGS = ["--no-defaults", "--plugin-load-add=mysql_clone.so", "--mysqlx=OFF", "--skip-networking"]
USER = "nobody" if os.geteuid() == 0 else None


def options(program: str) -> dict[str, tuple[str, str]]:
    """What the file can hold. Each name has its default and its argument: # for a number, and none for a switch."""
    text = subprocess.run([program, *FLAGS, "--verbose", "--help"], text=True, capture_output=True, check=True).stdout
    usage, table = text.split("Variables (--variable-name=value)")
    defaults = dict(re.findall(r"^([\w-]+) +(.*)$", table, re.MULTILINE))
    found = re.findall(r"^  (?:-\S, )?--([\w-]+)(?:\[?=(#|name))?", usage, re.MULTILINE)
    return {name.replace("-", "_"): (defaults.get(name, ""), argument) for name, argument in found}


def bare(program: str, switches: list[str]) -> Iterator[str]:
    """The switches that take no value, so that `name=value` in the file would keep the server from starting."""
    while True:
        command = [program, *FLAGS, *(f"--{name}=0" for name in switches), "--verbose", "--help"]
        errors = subprocess.run(command, text=True, capture_output=True).stderr
        if not (found := re.search(r"'--([\w-]+)' cannot take an argument", errors)):
            return
        refused = found[1].replace("-", "_")
        switches.remove(refused)
        yield refused


@contextmanager
def serve(program: str) -> Iterator[list[str]]:
    """Runs a new server, and gives the command of a client for it."""
    with tempfile.TemporaryDirectory() as folder:
        if USER:
            shutil.chown(folder, USER)
        places = [f"--datadir={folder}/data", f"--socket={folder}/socket", f"--log-error={folder}/log"]
        subprocess.run([program, "--no-defaults", "--initialize-insecure", *places], check=True, cwd=folder, user=USER)
        client = [str(Path(program).with_name("mysql")), "--no-defaults", places[1], "-uroot", "-N", "--force"]
        server = subprocess.Popen([program, *FLAGS, *places], cwd=folder, user=USER)
        try:
            while not ask(client, "SELECT 1")[0]:
                if server.poll() is not None:
                    sys.exit(f"{program} did not start")
                time.sleep(0.2)
            yield client
        finally:
            server.kill()
            server.wait()


def ask(client: list[str], *statements: str) -> tuple[list[str], dict[int, str]]:
    """The rows of all the statements, and the errors by the index of the statement."""
    done = subprocess.run(client, input="".join(f"{it};\n" for it in statements), text=True, capture_output=True)
    errors = re.findall(r"^ERROR .*? at line (\d+): (.*)$", done.stderr, re.MULTILINE)
    return done.stdout.splitlines(), {int(line) - 1: message for line, message in errors}


def choice(client: list[str], name: str) -> str:
    """No table lists an enum's choices, but SET GLOBAL takes each by its number."""
    probes = [f"SET GLOBAL {name} = {number}; SELECT @@GLOBAL.{name}" for number in range(MOST_CHOICES)]
    save, restore = f"SET @old = @@GLOBAL.{name}; SELECT @old", f"SET GLOBAL {name} = @old"
    (before, *after), errors = ask(client, save, *probes, restore)
    refusals = [errors.get(number + 1) for number in range(MOST_CHOICES)]
    count = refusals.count(None)
    choices = after[:count]
    # With a gap or another error, some choices were only refused for now. With a comma, it is a set.
    whole = count < MOST_CHOICES and all(it and "can't be set to the value" in it for it in refusals[count:])
    if not whole or before not in choices or not all(re.fullmatch(r"[\w-]+", it) for it in choices):
        return "string"
    words = dict.fromkeys([*choices, *AT_START.get(name, []), *map(str, range(count))])
    return '=~#"^(?i)({})$"#'.format("|".join(words))


def number(name: str, default: str, low: int, high: int) -> str:
    # The table has no fractions, and shows a negative bound as an unsigned one.
    if not re.fullmatch(r"-?\d+", default):
        return "number & >=0"
    low = low - 2**64 if low > high else low
    rule = f"int & >={low} & <={high}" if high else "int"
    # A default out of range asks the server to choose.
    if high and not low <= int(default) <= high:
        rule += f" | {default}"
    return rule if 0 < high < 4096 or re.fullmatch(NO_AMOUNT, name) else f"{rule} @storeResource()"


def parameters(program: str) -> Iterator[tuple[str, str, str]]:
    """Each name with its mode and its rule."""
    known = {name: it for name, it in options(program).items() if not re.fullmatch("|".join(LEFT_OUT), name)}
    with serve(program) as client:
        query = """SELECT variable_name, min_value, max_value, variable_value
            FROM performance_schema.variables_info JOIN performance_schema.global_variables USING (variable_name)"""
        variables = {name: rest for name, *rest in (row.split("\t") for row in ask(client, query)[0])}
        known = {name: it for name, it in known.items() if name in variables or re.fullmatch(OPTIONS, name)}
        for name in bare(program, [name for name, (_, argument) in known.items() if not argument]):
            del known[name]
        for name, (default, argument) in known.items():
            if name not in variables:
                yield name, "static", "string" if argument else SWITCH
                continue
            low, high, value = variables[name]
            complaint = ask(client, f"SET GLOBAL {name} = @@GLOBAL.{name}")[1].get(0, "")
            dynamic = name not in STATIC and not re.search("read.only", complaint)
            if argument == "#":
                rule = number(name, value if "." in value else default or value, int(low), int(high))
            elif argument:
                rule = choice(client, name) if dynamic else "string"
            else:
                rule = SWITCH
            yield name, "immutable" if name in IMMUTABLE else "dynamic" if dynamic else "static", rule


def main() -> None:
    rows: dict[tuple[str, str, str], list[str]] = defaultdict(list)
    sources = []
    for engine, path in (argument.split("=", 1) for argument in sys.argv[1:] or sys.exit(__doc__)):
        program = os.path.abspath(path)
        banner = subprocess.check_output([program, "--version"], text=True)
        sources.append(f"mysqld {banner.split(' Ver ')[1].split()[0]} ({engine})")
        for row in parameters(program):
            rows[row].append(engine)
    lines = sorted(f"{name}\t{','.join(engines)}\t{mode}\t{rule}\n" for (name, mode, rule), engines in rows.items())
    header = f"# Made by list_parameters.py from {', '.join(sources)}\n"
    Path(__file__).with_name("parameters.tsv").write_text(header + "".join(lines))


if __name__ == "__main__":
    main()
