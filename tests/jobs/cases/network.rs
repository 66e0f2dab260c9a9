//! The site's settings for TCP, what a rank listens on, and what it leaves behind.

use super::{on_two_hosts, passing, with_option};
use crate::harness::*;
use crate::tcp::{SECOND_CABLE, bulk, spare_the_launcher, steps, with_tools};

/// Writes the addresses on which rank 0 listens to the file `listeners`.
const NOTE_LISTENERS: &str =
    r#"on 0 -- ss -Hltnp | grep "pid=$PPID," | awk '{ print $4 }' | sort | xargs >listeners"#;

fn listens_on(job: Job, expected: &'static str) -> Job {
    steps(job, &[NOTE_LISTENERS]).check(move |outcome| {
        let found = outcome.read("listeners")?;
        ensure!(found.trim() == expected, "rank 0 listens on {found}, and not on {expected}");
        Ok(())
    })
}

/// A site whose parameter file keeps btl/tcp, which is not loaded, on eth1 and on a few ports.
fn site(job: Job, selection: &str) -> Job {
    let file = format!("{selection}\nbtl_tcp_port_min_v4 = 7100\nbtl_tcp_port_range_v4 = 5\n");
    let job = spare_the_launcher(with_tools(job, SECOND_CABLE)).file("site.conf", file);
    job.in_each_rank("export OMPI_MCA_mca_base_param_files=$PWD/site.conf")
}

fn site_file(job: Job, selection: &str) -> Job {
    listens_on(bulk(site(job, selection), 64..=80), "10.5.0.1:7100 127.0.0.1:7100")
}

fn own_settings_win(job: Job) -> Job {
    let job = site(job, "btl_tcp_if_include = eth1").mca("btl_mx_if_exclude", "eth1");
    listens_on(bulk(job.mca("btl_mx_port_min", 7000), 0..=0), "10.78.0.1:7000 127.0.0.1:7000")
}

/// Leaves out the option that names the hosts, so that the job runs where it is started.
const WITHOUT_HOSTS: &str = r#"run=("$@")
    for at in "${!run[@]}"; do [[ ${run[at]-} != --host ]] || unset "run[at]" "run[at+1]"; done"#;

fn one_host(job: Job) -> Job {
    let job = with_tools(job, "").mca("btl_mx_port_min", 7000).links(&["shm"]);
    let job = steps(job.driver(&format!("{WITHOUT_HOSTS}\n\"${{run[@]}}\"")), &["all 8"]);
    steps(job, &[NOTE_LISTENERS]).check(|outcome| {
        let found = outcome.read("listeners")?;
        ensure!(
            matches!(found.trim(), "127.0.0.1:7000" | "127.0.0.1:7001"),
            "it listens on {found}"
        );
        Ok(())
    })
}

/// Two jobs of one host each.
fn jobs_that_connect(job: Job) -> Job {
    let driver = format!(
        r#"{WITHOUT_HOSTS}
        ompi-server --no-daemonize -r uri & names=$!
        await test -s uri
        export OMPI_MCA_pmix_server_uri=file:uri
        "${{run[@]}}" accept & server=$!
        ip netns exec b unshare --uts bash -c 'hostname b; exec "$@"' - "${{run[@]}}" connect
        wait $server
        kill $names"#
    );
    passing(with_tools(job, "").ranks(1).driver(&driver), "meeting", &[]).links(&["tcp"])
}

/// Neither host has a route to the other for the first 5 s of their first contact.
fn outage(job: Job) -> Job {
    let job = spare_the_launcher(with_tools(job, SECOND_CABLE)).mca("btl_mx_if_include", "eth1");
    let cut = "on 0 -- ip link set eth1 down; (sleep 5; ip link set eth1 up) >/dev/null 2>&1 &";
    steps(job, &[cut, "flow 1 8", "all 300000"])
}

/// pml/ob1 does not tell a BTL which sends block. The others have credit for 20 messages, so their
/// blocking sends also find it low, and find none.
fn held(job: Job) -> Job {
    if job.transport() == Mx {
        return passing(job, "held", &["3"]);
    }
    let job = with_option(with_option(job, "short_recv_num", 1), "short_recv_size", 32 << 10);
    passing(job, "held", &["40"])
}

fn batched(job: Job) -> Job {
    let job = steps(with_tools(job, ""), &["all 8", "post 3000 8 -- :"]);
    job.check(|outcome| {
        let calls = outcome.total("tcp", "system_calls");
        ensure!(calls < 1000, "3000 sends in a row took {calls} system calls");
        Ok(())
    })
}

pub fn trials() -> Vec<Trial> {
    let excluding = |job: Job| site_file(job.ompi(V5), "btl_tcp_if_exclude = lo,10.78.0.0/24");
    [
        on_two_hosts("a_site_file_includes", |job| site_file(job, "btl_tcp_if_include = eth1")),
        on_two_hosts("ompi5::a_site_file_excludes", excluding),
        on_two_hosts("own_settings_beat_the_sites", own_settings_win),
        on_two_hosts("one_host_listens_on_loopback_alone", one_host),
        on_two_hosts("listens_once_another_host_connects", jobs_that_connect),
        on_two_hosts("an_outage_at_first_contact", outage),
        on_two_hosts("a_blocking_call_leaves_nothing_behind", held),
        on_two_hosts("a_burst_of_isends_is_batched", batched),
    ]
    .into_iter()
    .flatten()
    .collect()
}
