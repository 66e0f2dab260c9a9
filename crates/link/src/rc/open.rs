//! Opens the ports, shares the locked-memory limit among them, and publishes their addresses.

#![forbid(unsafe_code)]

use std::sync::Arc;

use ferrule_base::params::Owner;
use ferrule_base::sync::Lock;
use ferrule_base::{Access, Runtime};
use parking_lot::Mutex;
use zerocopy::IntoBytes;

use super::cache::Cache;
use super::connection::Common;
use super::dialer::Dialer;
use super::plan::Plan;
use super::pool::SharedReceives;
use super::released::Log;
use super::send::Outbox;
use super::state::State;
use super::wire::Listing;
use super::{Config, RECORD, Rc};
use crate::verbs::{
    self, Abilities, Budget, Buffers, Findings, PinError, Port, Protocol, Rail, Service, Srq,
};

static RELEASED: Log = Log::new();
pub static WHY_NONE: Mutex<String> = Mutex::new(String::new());

pub fn open(runtime: &'static dyn Runtime) -> Result<Vec<Rc>, String> {
    let config = Config::load(runtime, Owner::MVAPI)?;
    let selection = config.selection(runtime)?;
    // A quarter of the limit is left to other users of it. Each port may take half of what
    // remains for its queues, and the rest is for the program's own memory.
    let mut unclaimed = verbs::locked_memory_limit().map(|limit| limit / 4 * 3);
    let mut watched = None;
    let ports = selection.open(runtime, &mut WHY_NONE.lock(), |port, budget| {
        // Open MPI rewrites the code of `mmap` and its kin, which a starting thread would be in.
        watched
            .get_or_insert_with(|| runtime.watch_memory(|start, len| RELEASED.record(start, len)));
        let able = try_port(&port, &config, &selection.config)?.accept(runtime, &port);
        let locked = unclaimed.map(|bytes| bytes / 2);
        let (state, listing) = open_port(runtime, &config, port, able, (locked, budget))?;
        let need = state.common.plan.need(runtime.job_size());
        unclaimed = unclaimed.map(|bytes| bytes - need.min(bytes / 2));
        Ok((state, listing))
    })?;
    let listings: Arc<[Listing]> = ports.iter().map(|rail| rail.link.1).collect();
    runtime.publish(RECORD, listings.as_bytes());

    let log = (watched == Some(true)).then_some(&RELEASED);
    let links = ports.into_iter().enumerate().map(
        |(index, Rail { preference, is_near, link: (mut state, _) })| {
            state.cache = Cache::new(log, config.reg_mru_len);
            state.cache.most_pinned = unclaimed.map_or(usize::MAX, |bytes| bytes / listings.len());
            let (common, listings) = (state.common.clone(), listings.clone());
            let enrolled = Lock::new(Default::default());
            Rc {
                state: Lock::new(state),
                common,
                runtime,
                listings,
                index,
                preference,
                is_near,
                enrolled,
            }
        },
    );
    Ok(links.collect())
}

/// What works on `port` of all that the parameters allow, or why it makes no connections.
pub fn try_port(
    port: &Arc<Port>,
    config: &Config,
    shared: &verbs::Config,
) -> Result<Findings, String> {
    let wished = Abilities {
        inline: config.max_inline_data,
        unsignalled: true,
        atomics: config.use_atomics && port.caps.atomics,
        unlocked: shared.thread_domains,
    };
    let Plan { tuning, priorities, .. } = Plan::new(config, &port.caps, wished, false, 0);
    if tuning.reads_in == 0 || tuning.reads_out == 0 || priorities[0].sends < 4 {
        return Err("it lacks RDMA reads, or its queues are too short".into());
    }
    verbs::try_out(port, Service::Connected(tuning), wished)
        .map_err(|why| format!("it makes no reliable connections: {why}"))
}

fn open_port(
    runtime: &'static dyn Runtime,
    config: &Config,
    port: Arc<Port>,
    able: Abilities,
    (locked, budget): (Option<usize>, Budget),
) -> Result<(State, Listing), String> {
    let caps = &port.caps;
    // An iWARP connection breaks when it finds no receive, where others try again.
    let may_share = caps.max_srq_wr >= 4 && !port.record.is(Protocol::Iwarp);
    if config.use_srq == Some(true) && !may_share {
        runtime.warn(&format!(
            "mvapi: {} cannot share receive queues; btl_mvapi_use_srq is ignored",
            port.name
        ));
    }
    // The need is given as a limit that leaves this port enough.
    let plan = Plan::fit(config, caps, able, may_share, runtime.job_size(), locked, budget)
        .map_err(|error| PinError { need: error.need * 8 / 3 + 8, ..error }.to_string())?;

    let srq = |priority: usize| {
        Srq::new(&port, plan.priorities[priority].shared[2], priority)
            .map_err(|error| error.to_string())
    };
    let srqs = if plan.shared { Some([srq(0)?, srq(1)?]) } else { None };
    let pin = || {
        let queues = srqs.iter().flatten().enumerate();
        let queues = queues.map(|(priority, srq)| {
            SharedReceives::new(&port, srq.clone(), priority, &plan.priorities[priority])
        });
        let buffers = (Outbox::new(&port, &plan)?, queues.collect::<Result<_, _>>()?);
        Ok((buffers, Buffers::new(&port, 1, 8, Access::REMOTE_READ)?))
    };
    let (buffers, zeros) =
        pin().map_err(|error| PinError { need: plan.need(1), ..error }.to_string())?;
    runtime.trace(&format!("mvapi: {} is {}, with {plan}", port.name, port.record));

    let common = Arc::new(Common { port, plan, srqs, zeros });
    let (dialer, listing) = Dialer::start(&common, config, runtime.me())?;
    if plan.own_path && listing.service != 0 {
        runtime.warn(&format!(
            "mvapi: rdma_cm chooses the path on {}, and ignores btl_mvapi_ib_pkey_ix, \
             ib_service_level, ib_static_rate and ib_src_path_bits; use ib_traffic_class, or set \
             btl_mvapi_connect to datagram",
            common.port.name
        ));
    }
    Ok((State::new(runtime, common, dialer, buffers, Cache::new(None, 0)), listing))
}
