//! The parameters that every BTL has, and how they combine with what suits a link.

#![forbid(unsafe_code)]

use ferrule_base::params::Owner;

use crate::ompi::layout;

/// Room for ob1's largest header and some data.
const SMALLEST: i64 = 128;
const LARGEST: i64 = 1 << 30;
const MAX: i64 = i64::MAX;
const MAX_32: i64 = u32::MAX as i64;

ferrule_base::params! {
    /// Open MPI's standard BTL parameters. With `auto`, each module takes what suits its link.
    pub struct Standard {
        eager_limit: Option<usize> = "auto", Size(SMALLEST, LARGEST),
            "The largest message, with its header, that is sent without waiting for the receiver";
        rndv_eager_limit: Option<usize> = "auto", Size(0, LARGEST),
            "The data sent along with a request to send a longer message; none on Open MPI 5";
        max_send_size: Option<usize> = "auto", Size(SMALLEST, LARGEST),
            "The largest fragment of a message that is sent by copying; the link may lower it";
        min_rdma_pipeline_size: Option<usize> = "auto", Size(0, MAX),
            "The message size from which a pipeline of puts is used where a get is not";
        rdma_pipeline_send_length: Option<usize> = "auto", Size(0, MAX),
            "The part of a pipelined message that is sent by copying";
        rdma_pipeline_frag_size: Option<usize> = "auto", Size(1, MAX),
            "The largest put of a pipelined message";
        get_limit: Option<usize> = "auto", Size(0, MAX), "The largest get; 0 is no limit";
        put_limit: Option<usize> = "auto", Size(0, MAX), "The largest put; 0 is no limit";
        get_alignment: usize = "0", Size(0, 4096), "The alignment that Open MPI gives to gets";
        put_alignment: usize = "0", Size(0, 4096), "The alignment that Open MPI gives to puts";
        exclusivity: Option<u32> = "auto", Number(0, MAX_32 - 1),
            "Of the BTLs that reach a peer, only those with the highest value carry its messages";
        latency: Option<u32> = "auto", Number(0, i32::MAX as i64 - 1),
            "Of equally exclusive BTLs, those with the lowest value carry short messages";
        bandwidth: Option<u32> = "auto", Number(1, MAX_32),
            "Mbit/s, which sets a module's share of a striped message";
        flags: Option<Vec<String>> = "auto", List,
            "What Open MPI may use beside send: any of put, get and inplace, or their sum as a \
             number (2, 4 and 8); windows need put and get";
        atomic_flags: () = "", NoEffect, "the link decides which atomics there are";
        free_list_num: usize = "8", Number(0, 1 << 20), "Descriptors made at the start";
        free_list_inc: usize = "32", Number(1, 1 << 20),
            "Small descriptors made at once when none is free";
        free_list_max: i64 = "1024", Number(-1, MAX),
            "The most free descriptors of one size that are kept, or -1; more are made when needed";
        first_frag_size: () = "", OldName("eager_limit"), "The old name of eager_limit";
        min_send_size: () = "", OldName("rndv_eager_limit"), "The old name of rndv_eager_limit";
        min_rdma_size: () = "", OldName("min_rdma_pipeline_size"),
            "The old name of min_rdma_pipeline_size";
        max_rdma_size: () = "", OldName("rdma_pipeline_frag_size"),
            "The old name of rdma_pipeline_frag_size";
    }
}

/// What suits one link, for the parameters that the user left at `auto`.
#[derive(Clone, Copy, Debug)]
pub struct Tuning {
    pub eager_limit: usize,
    pub max_send_size: usize,
    pub exclusivity: u32,
    pub latency: u32,
    /// In Mbit/s.
    pub bandwidth: u32,
    /// Whether eager messages that cannot leave at once wait in the user's buffer, uncopied.
    pub in_place: bool,
    /// Whether puts, gets and atomics gain from a registered local buffer.
    pub pins: bool,
}

impl Standard {
    /// The eager limit and the largest fragment, on a link that carries `max_message` bytes.
    pub(super) fn send_limits(&self, tuning: Tuning, max_message: usize) -> (usize, usize) {
        let eager = self.eager_limit.unwrap_or(tuning.eager_limit);
        let largest = self.max_send_size.unwrap_or(tuning.max_send_size.max(eager));
        let largest = largest.min(max_message);
        (eager.min(largest), largest)
    }

    /// The module's flags.
    pub(super) fn module_flags(&self, owner: Owner, tuning: Tuning) -> Result<u32, String> {
        const ONE_SIDED: usize = layout::BTL_FLAG_PUT | layout::BTL_FLAG_GET;
        let mut flags = ONE_SIDED | if tuning.in_place { layout::BTL_FLAG_INPLACE } else { 0 };
        if let Some(words) = &self.flags {
            let wanted = words.iter().try_fold(0, |sum, word| Some(sum | flag(word)?));
            flags = (ONE_SIDED | layout::BTL_FLAG_INPLACE)
                & wanted.ok_or_else(|| {
                    format!(
                        "{} is \"{}\", which is not allowed; set it to auto, a number, or a list \
                         of send, put, get and inplace",
                        owner.full_name("flags"),
                        words.join(","),
                    )
                })?;
        }
        if flags & ONE_SIDED == ONE_SIDED {
            flags |= layout::BTL_FLAG_FETCHING | layout::BTL_FLAG_REMOTE_COMPLETION;
        }
        Ok((flags | layout::BTL_FLAG_SEND) as u32)
    }
}

fn flag(word: &str) -> Option<usize> {
    match word.to_ascii_lowercase().as_str() {
        "put" => Some(layout::BTL_FLAG_PUT),
        "get" => Some(layout::BTL_FLAG_GET),
        "inplace" => Some(layout::BTL_FLAG_INPLACE),
        // Open MPI's other names for flags, which are always on or never apply.
        "send" | "atomics" | "fetching-atomics" | "need-ack" | "need-csum" | "hetero-rdma" => {
            Some(0)
        }
        word => match word.strip_prefix("0x") {
            Some(digits) => usize::from_str_radix(digits, 16).ok(),
            None => word.parse().ok(),
        },
    }
}
