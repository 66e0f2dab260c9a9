//! What a user is told: by `ompi_info`, by `ferrule-info` under `mpirun`, and within a job.

use crate::harness::*;

fn job(transport: Transport, ompi: OpenMpi) -> Job {
    Job::new(transport).ompi(ompi).program("everyone").args(&["1", "100000"])
}

fn once(job: Job, message: &'static str) -> Job {
    job.says(message).check(move |outcome| {
        let count = outcome.stderr.matches(message).count();
        ensure!(count == 1, "{message:?} was said {count} times");
        Ok(())
    })
}

fn idle_under_ucx() -> Job {
    let ucx = [("pml", "ucx"), ("pml_ucx_tls", "any"), ("pml_ucx_devices", "any")];
    let job = job(Mx, V4).ranks(3).mcas(&ucx).env("UCX_TLS", "self,posix").links(&[]).noisy();
    once(job, "chose pml/ucx, which sends no message through a BTL; add --mca pml ob1")
}

fn ompi_info_explains_every_parameter(ompi: OpenMpi) -> Result {
    let path = format!("{}:SYSTEM_DEFAULT", ompi.components()?.display());
    let mut command = ompi.command("ompi_info");
    command.env("OMPI_MCA_mca_base_component_path", path);
    let listing = output_of(command.args(["--all", "--parsable"]))?;
    for component in ferrule::component::ALL {
        for (name, param) in component.params() {
            let key = format!(":param:{}:help:", component.owner.full_name(&name));
            let help = listing.lines().find(|line| line.contains(&key));
            ensure!(help.is_some_and(|line| line.contains(param.help)), "{key} is {help:?}");
        }
    }
    Ok(())
}

fn verbose(ompi: OpenMpi) -> Job {
    let job = job(Mx, ompi).ranks(3).two_hosts("").mca("btl_mx_verbose", 100).says("ferrule: rank");
    job.check(|outcome| {
        let chosen = |line: &&str| line.contains("rank 0: mx over") && line.contains(" reaches ");
        let lines: Vec<_> = outcome.stderr.lines().filter(chosen).collect();
        for (peer, link) in [("rank 1 on a: it shares", "over shm"), ("rank 2 on b: ", "over tcp")]
        {
            let mut named = lines.iter().filter(|line| line.contains(peer)).peekable();
            ensure!(named.peek().is_some(), "no link is named for {peer}");
            ensure!(named.all(|line| line.contains(link)), "more than {link} is named for {peer}");
        }
        Ok(())
    })
}

fn dump(transport: Transport, ompi: OpenMpi, parameter: &str) -> Job {
    let driver = r#""$@" &
        until [ -s waiting ]; do sleep 0.1; done
        kill -USR2 "$(cat waiting)"
        until grep -q 'state of rank 0' stderr; do sleep 0.1; done
        touch go; wait $!"#;
    let job = Job::new(transport).ompi(ompi).program("stuck").mca(parameter, "USR2").driver(driver);
    job.noisy().says("ferrule: state of rank 0").says("shm to rank 1")
}

/// The job has a PID namespace of its own, so that no other job's ranks are asked.
fn asked(ompi: OpenMpi) -> Job {
    let driver = format!(
        r#"unshare --pid --fork --mount-proc bash -ec '"$@" &
        until [ -s waiting ] && "$0" --waiting >answer && grep -q MPI_Scan answer && grep -q "tag 77" answer
        do sleep 0.1; done
        cat answer; "$0" --waiting --json --timeout 1; touch go; wait $!' '{}' "$@""#,
        in_checkout("target/tool/ferrule-info").display()
    );
    let job = Job::new(Pml).ompi(ompi).ranks(3).program("stuck").driver(&driver);
    let words = [
        "Rank 0 (stuck, process ",
        ", tag 77, context 0 (MPI_COMM_WORLD)",
        "unexpected messages, oldest first: 1\n    from rank 1 ",
        "unfinished sends: 1\n    to rank 1 ",
        ", in MPI_Scan, context 0",
        "no answer: it is outside MPI",
        "\"state\": null",
    ];
    words.into_iter().fold(job, Job::prints)
}

fn watchdog() -> Job {
    let driver = r#""$@" & until grep -q 'tag 77' stderr; do sleep 0.1; done; touch go; wait $!"#;
    let only_first = "[ $RANK != 0 ] || export OMPI_MCA_pml_ferrule_watchdog=1";
    let job = Job::new(Pml).program("stuck").in_each_rank(only_first).driver(driver);
    job.noisy()
        .says("rank 0 has waited for 1 s with nothing moving")
        .says("state of rank 0")
        .says("tag 77")
}

fn report(job: Job, form: &str) -> Job {
    let name = job.prefix() + "report";
    job.ranks(4).two_hosts("").mca(&name, form).noisy()
}

fn report_as_json(ompi: OpenMpi) -> Job {
    let job = suite(Job::new(Pml).ompi(ompi), &["--scale", "0.05", "windows.create", "sizes"]);
    report(job, "JSON").check(|outcome| {
        let lines: Vec<_> = outcome.stderr.lines().filter(|it| it.starts_with('{')).collect();
        ensure!(lines.len() == 1, "there are {} reports", lines.len());
        let report: serde_json::Value = serde_json::from_str(lines[0])?;
        ensure!(report["ranks"] == 4 && report["hosts"] == 2, "wrong ranks or hosts");
        let (told, sent) =
            (&report["links"]["tcp"]["bytes_sent"], outcome.total("tcp", "bytes_sent"));
        ensure!(
            told.as_u64().is_some_and(|it| (sent / 2..=sent).contains(&it)),
            "{told} of {sent}"
        );
        ensure!(report["message_sizes"][2]["messages"].as_u64() > Some(0), "no sizes");
        let waited = |place: usize| report["waiting"][place]["most_seconds"].as_f64() > Some(0.0);
        ensure!((0..4).all(waited), "a kind of waiting is missing");
        Ok(())
    })
}

/// The file takes the place of the site's, which keeps other PMLs from winning.
fn with_file(job: Job, text: &str) -> Job {
    job.file("site.conf", text).env("OMPI_MCA_mca_base_param_files", "site.conf").mca("pml", "ob1")
}

fn misspelt(ompi: OpenMpi) -> Job {
    let job = job(Mx, ompi).mca("btl_mx_eagre_limit", 1).env("OMPI_MCA_BTL_MX_SHARED_MEM", 1);
    let job = with_file(job, "# btl_mx_x = 1\nbtl_mx_ringsize = 64k\nbtl_ofud_x = 1\n");
    once(
        job,
        "btl_mx_eagre_limit is not a parameter and is ignored; the nearest is btl_mx_eager_limit",
    )
    .says("BTL_MX_SHARED_MEM is not a parameter and is ignored; the nearest is btl_mx_shared_mem")
    .says("btl_mx_ringsize is not a parameter and is ignored; the nearest is btl_mx_ring_size")
}

/// The job can only show TCP if `shared_mem` was read as off.
fn as_people_type(ompi: OpenMpi) -> Job {
    let file = "btl_mx_shared_mem = \"OFF\" # for now\r\nbtl_mx_eager_limit=8K\r\n\
                btl_mx_if_include = lo, eth0,\r\n";
    let job = with_file(job(Mx, ompi), file);
    job.mca("btl_mx_max_send_size", "'64 KiB'").links(&["tcp"])
}

fn survey(job: Job, options: &[&str]) -> Job {
    let program = in_checkout("target/tool/ferrule-info");
    job.installed(&program.to_string_lossy()).args(options).two_hosts("").ranks(3)
}

fn has_row(job: Job, words: &'static str) -> Job {
    job.check(move |outcome| {
        let tidy = |line: &str| line.split_whitespace().collect::<Vec<_>>().join(" ");
        ensure!(outcome.stdout.lines().any(|it| tidy(it).starts_with(words)), "no row {words:?}");
        Ok(())
    })
}

fn pairs(ompi: OpenMpi) -> Job {
    let job = survey(Job::new(Mx).ompi(ompi), &["--timeout", "60"]);
    ["0 on a 1 on a shm", "0 on a 2 on b tcp", "1 on a 2 on b tcp"].into_iter().fold(job, has_row)
}

fn broken_pair(verdict: &str) -> Job {
    let wall = format!(
        "for host in a b; do ip netns exec $host nft 'add table inet wall
         add chain inet wall in {{ type filter hook input priority 0; }}
         add rule inet wall in tcp dport 5000-5009 {verdict}'; done"
    );
    let job = survey(Job::new(Mx), &["--timeout", "5"]).setup(&wall).mca("btl_mx_port_min", 5000);
    has_row(has_row(job, "0 on a 1 on a shm"), "0 on a 2 on ? BROKEN").fails_with("")
}

/// `ferrule-info` on a host with Soft-RoCE, where it is installed in a directory of its own.
fn rdma_ports() -> Vec<Trial> {
    let driver = format!(
        "make -s -C '{}' -o build -o target/tool/ferrule-info install COMPONENT_DIR=$TMPDIR/dir
         OMPI_MCA_opal_mca_base_component_path=$TMPDIR/dir:SYSTEM_DEFAULT $TMPDIR/dir/bin/ferrule-info",
        in_checkout("").display()
    );
    let job = Job::new(Stock).installed("true").driver(&driver).limit(900);
    let job = has_row(job, "RDMA port rxe0:1 active, Ethernet");
    let job = has_row(job, "GID 1 0000:0000:0000:0000:0000:ffff:").prints("RoCE v2");
    let job = job.prints("--mca pml ferrule ./app");
    Guest::new().job("soak::diagnostics::rdma_ports", job).trials()
}

pub fn trials() -> Vec<Trial> {
    let mut trials = vec![
        idle_under_ucx().trial("diagnostics::idle_under_ucx"),
        dump(Portals4, V4, "mtl_portals4_dump_signal")
            .says("unmatched receives, oldest first: 1\n    from rank 1 ")
            .says(", tag 77, context 0")
            .trial("diagnostics::dump::portals4"),
        watchdog().trial("diagnostics::watchdog"),
        once(report(job(Pml, V4), "1"), "ferrule: report of 4 ranks on 2 hosts")
            .says("up to 4M")
            .trial("diagnostics::report::pml"),
        report(job(Mx, V4), "text")
            .says("ferrule: report")
            .says("\n  tcp ")
            .trial("diagnostics::report::mx"),
        job(Mx, V4)
            .mca("btl_mx_verbose", 1)
            .says("ferrule: rank")
            .says("tcp carried nothing")
            .trial("diagnostics::idle_link"),
        broken_pair("drop").trial("diagnostics::pairs::silent"),
        broken_pair("reject with tcp reset").trial("diagnostics::pairs::refused"),
        survey(Job::new(Portals4).mca("pml", "cm"), &["--json", "--timeout", "60"])
            .prints("\"portals4\",")
            .trial("diagnostics::pairs::json"),
        has_row(survey(Job::new(Pml), &["--timeout", "60"]), "0 on a 2 on b tcp")
            .prints("The job runs on pml/ferrule.")
            .trial("diagnostics::pairs::pml"),
    ];
    for ompi in OpenMpi::BOTH {
        let name = |case| format!("diagnostics::{ompi}::{case}");
        trials.extend([
            trial(name("ompi_info"), move || ompi_info_explains_every_parameter(ompi)),
            dump(Mx, ompi, "btl_mx_dump_signal").says("peer 1 tag 77").trial(name("dump")),
            asked(ompi).trial(name("asked")),
            report_as_json(ompi).trial(name("report")),
            verbose(ompi).trial(name("verbose")),
            misspelt(ompi).trial(name("misspelt")),
            as_people_type(ompi).trial(name("as_people_type")),
            pairs(ompi).trial(name("pairs")),
        ]);
    }
    trials.extend(rdma_ports());
    trials
}
