//! coll/ferrule. Its counters are those of the link `coll`.

use crate::cable::total_within;
use crate::cases::devices::with_device;
use crate::harness::*;

/// Over ob1 and mx, where the component has to be asked for.
fn by_priority() -> Job {
    Job::new(Mx).mca("coll_ferrule_priority", 40)
}

/// The component ran at least so many collectives on each rank, in shared memory.
pub fn took(job: Job, each: u64) -> Job {
    job.check(move |outcome| {
        let ranks: Vec<_> = outcome.summaries.iter().filter(|it| it.link == "coll").collect();
        let fewest = ranks.iter().map(|it| it.counters["transfers"]).min();
        ensure!(fewest >= Some(each), "a rank's module ran {fewest:?} collectives, not {each}");
        ensure!(outcome.total("coll", "connections") > 0, "no ranks shared memory");
        Ok(())
    })
}

fn naive(job: Job, scale: &str, cases: &[&str]) -> Job {
    took(suite(job, &["--scale", scale]).args(cases).limit(280), 20)
}

/// Gives each rank the `/dev/shm` of the host that its digit names, so that TCP joins the hosts.
fn on_hosts(job: Job, digits: &str) -> Job {
    let enter = format!(
        r#"hosts={digits}; mkdir -p /dev/shm/${{hosts:RANK:1}}
        set -- unshare --mount sh -c 'mount --bind "$0" /dev/shm && exec "$@"' /dev/shm/${{hosts:RANK:1}} "$@""#
    );
    let job = job.ranks(digits.len()).private_shm("size=512m").in_each_rank(&enter);
    total_within(job.links(&["shm", "tcp"]), "coll", "bytes_sent", 10_000..)
}

fn teams(job: Job, args: &[&str]) -> Job {
    job.program("teams").args(args).prints("passed")
}

/// Open MPI's own transports, with the component on the path.
fn over_stock(ompi: OpenMpi) -> Result<Job> {
    let job = Job::new(Stock).ompi(ompi).components(ompi.components()?);
    Ok(job.mcas(&[("coll_ferrule_priority", "40"), ("coll_ferrule_summary", "1")]))
}

fn over_ucx() -> Result {
    let ucx = [("pml", "ucx"), ("pml_ucx_tls", "any"), ("pml_ucx_devices", "any")];
    let job = over_stock(V4)?.ranks(3).mcas(&ucx).env("UCX_TLS", "self,posix").noisy();
    naive(job, "0.05", &["naive"]).run().map(drop)
}

/// With ranks in no order, coll/han hands calls on.
fn above_han() -> Job {
    let job = Job::new(Pml).ranks(3).two_hosts("").mca("coll_han_priority", 35);
    suite(job, &["--scale", "0.02", "naive.world"])
}

fn stays_off(job: Job) -> Job {
    teams(job, &["sums", "50"]).check(|outcome| {
        ensure!(outcome.summaries.iter().all(|it| it.link != "coll"), "the component started");
        Ok(())
    })
}

/// Four ranks on each of two hosts. Setting up and warming up take the other messages.
fn once_on_the_cable(job: Job) -> Job {
    let job = teams(job.ranks(8).two_hosts("").mca("coll_ferrule_warm_up", 0), &["sums", "1000"]);
    took(job, 1000).check(|outcome| {
        for host in 0..2 {
            let ranks =
                outcome.summaries.iter().filter(|it| it.link == "tcp" && it.rank / 4 == host);
            let sent: u64 = ranks.map(|it| it.counters["sent"]).sum();
            ensure!((1000..1100).contains(&sent), "host {host} sent {sent} frames");
        }
        Ok(())
    })
}

fn many(job: Job, count: u64, shm: &str) -> Job {
    let job = teams(job.private_shm(shm), &["many", &count.to_string()]).limit(280);
    total_within(took(job, count / 20), "coll", "registration_hits", count / 20..)
}

fn dump(job: Job) -> Job {
    let driver = r#""$@" &
        until [ -s waiting ]; do sleep 0.1; done
        until grep -q 'not arrived: rank 2' stderr; do kill -USR2 "$(cat waiting)"; sleep 0.3; done
        touch go; wait $!"#;
    let job =
        teams(job.ranks(3), &["stuck"]).mca("coll_ferrule_dump_signal", "usr2").driver(driver);
    job.noisy()
        .says("ferrule: state of rank 0")
        .says("in MPI_Allreduce on MPI_COMM_WORLD; not arrived")
}

/// The launcher sees only a script that outlives its rank, and no link of Ferrule's is there to notice.
fn dead_rank(ompi: OpenMpi, args: &[&str], collective: &str) -> Result {
    let job = over_stock(ompi)?.ranks(3).program("teams").args(args);
    let job = job.in_each_rank(r#"[ $RANK != 2 ] || { "$@" || exec sleep 100; }"#).limit(60);
    job.fails_with(&format!("has ended, and {collective} on MPI_COMM_WORLD needs it"))
        .run()
        .map(drop)
}

pub fn trials() -> Vec<Trial> {
    let device = took(with_device(teams(Job::new(Pml), &["device"])), 6);
    let mut trials = vec![
        trial("coll::ompi4::over_ucx", over_ucx),
        above_han().trial("coll::ompi4::above_han"),
        device.trial("coll::ompi5::device_buffers"),
    ];
    for ompi in OpenMpi::BOTH {
        let (job, is_v4) = (|| Job::new(Pml).ompi(ompi), ompi == V4);
        let (quick, slow) = (
            |name: &str| format!("coll::{ompi}::{name}"),
            |name: &str| format!("soak::coll::{ompi}::{name}"),
        );
        // On few cores, many ranks would always do without the tree.
        let by_tree_on_5 = |ranks| job().ranks(ranks).mca("coll_ferrule_flat", u8::from(is_v4));
        let briefly = ["naive", "--skip", "naive.split", "--skip", "naive.ahead"];
        let jobs = [
            ("one_rank", suite(job().ranks(1), &["--scale", "0.02", "naive"])),
            ("2_ranks", naive(job(), "1", &["naive"])),
            ("5_ranks_threads", naive(job().ranks(5), "0.1", &["--threads", "naive"])),
            ("1_to_17_ranks", naive(by_tree_on_5(17), "0.03", &["naive.world", "naive.split"])),
            ("2_hosts", naive(job().ranks(5).two_hosts(""), "0.1", &["--threads", "naive"])),
            (
                "3_hosts",
                naive(on_hosts(job(), if is_v4 { "001112" } else { "210120" }), "0.1", &briefly),
            ),
            (
                "4_hosts",
                naive(on_hosts(job(), "01233"), "0.5", &["naive.world", "naive.same_bits"]),
            ),
            ("5_hosts", naive(on_hosts(job(), "0102304001"), "0.03", &briefly)),
            (
                "from_the_first_call",
                took(suite(job().ranks(3).mca("coll_ferrule_warm_up", 0), &["--scale", "0.1"]), 20),
            ),
            (
                "without_memory",
                total_within(
                    suite(
                        job().ranks(3).mca("coll_ferrule_memory", 0),
                        &["--scale", "0.05", "naive"],
                    ),
                    "coll",
                    "connections",
                    0..1,
                ),
            ),
            ("small_dev_shm", many(job().ranks(4), 100, "size=4m")),
            ("over_ob1", naive(by_priority().ompi(ompi).ranks(4).two_hosts(""), "0.1", &briefly)),
            ("turned_off", stays_off(job().mca("coll_ferrule_priority", 0))),
            ("tuned_has_rules", stays_off(job().mca("coll_tuned_use_dynamic_rules", 1))),
            ("pml_for_the_mtl", stays_off(Job::new(Portals4).ompi(ompi))),
            ("unnamed", stays_off(Job::new(Mx).ompi(ompi))),
            ("once_on_the_cable", once_on_the_cable(job())),
            ("dump", dump(job())),
            ("idle_sleep", took(teams(job().mca("coll_ferrule_idle_sleep", 1000), &["sleeps"]), 2)),
            ("unsafe_program", took(teams(job().ranks(3), &["unsafe", "200"]), 200)),
            ("truncated", took(teams(job().ranks(3), &["longer"]), 3)),
        ];
        trials.extend(jobs.map(|(name, job)| job.trial(quick(name))));
        let name = if is_v4 { quick("20000_communicators") } else { slow("20000_communicators") };
        trials.push(many(job(), 20_000, "size=256m").trial(name));
        trials.push(trial(quick("dead_rank"), move || match ompi {
            V4 => dead_rank(ompi, &["dies"], "MPI_Allreduce"),
            _ => dead_rank(ompi, &["dies", "1"], "a non-blocking allreduce"),
        }));
        // With the tree, an alltoall of this many ranks goes to the component below.
        trials.push(naive(by_tree_on_5(34), "0.05", &["naive.world"]).trial(quick("34_ranks")));
        for ranks in [64, 130] {
            let job = naive(by_tree_on_5(ranks), "0.05", &["naive", "--skip", "naive.split"]);
            trials.push(job.limit(1800).trial(slow(&format!("{ranks}_ranks"))));
        }
    }
    trials
}
