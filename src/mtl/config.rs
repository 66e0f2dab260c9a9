//! The MTL's parameters.

use ferrule_engine::tagged;
use ferrule_engine::worker::Links;

ferrule_base::params! {
    /// The settings of the MTL and its providers.
    pub struct Config {
        priority: i32 = "60", Number(0, 1000),
            "Rank among MTLs and PMLs when the component is named; it must beat ob1 and ucx";
        provider: Option<&'static str> = "auto", Choice(&["builtin", "system"]),
            "Who performs Portals 4 operations; auto is the system's library if built with one";
        link: &'static str = "tcp", Choice(&["tcp", "rc", "ud"]),
            "What the built-in provider uses between hosts: TCP, or RC or UD verbs";
        send_event_queue_size: usize = "1024", Number(4, 1 << 24),
            "Events that the system provider can hold for puts and gets; more operations wait";
        recv_event_queue_size: usize = "1024", Number(4, 1 << 24),
            "Events that the system provider can hold for arrivals before it disables the portal";
        use_logical: bool = "0", Flag,
            "Address peers by rank, resolving the whole job at start and admitting no other job";
        shortcut: bool = "1", Flag,
            "Let pml/ferrule, which is faster, do the work of pml/cm and the MTL, where no PML is \
             named and the provider is builtin";
        test_faults: usize = "0", Number(0, i64::MAX),
            "For tests: the built-in provider disables its portal after this many puts, and \
             drops a get after this many gets; 0 is never";
    }
}

impl Config {
    /// Shared memory and the one link that `link` names.
    pub fn links(&self) -> Links {
        let is = |name| self.link == name;
        Links { shm: true, rc: is("rc"), ud: is("ud"), tcp: is("tcp") }
    }

    /// Whether the PML can do all that these settings ask for.
    pub fn suits_the_pml(&self) -> bool {
        let is_builtin =
            self.provider.map_or(!cfg!(feature = "system-portals"), |it| it == "builtin");
        self.shortcut && is_builtin && self.test_faults == 0
    }

    pub fn builtin(&self) -> tagged::builtin::Settings {
        tagged::builtin::Settings { logical: self.use_logical, fault_period: self.test_faults }
    }

    #[cfg(feature = "system-portals")]
    pub fn system(&self, protocols: &tagged::Config) -> tagged::system::Settings {
        tagged::system::Settings {
            logical: self.use_logical,
            send_events: self.send_event_queue_size,
            receive_events: self.recv_event_queue_size,
            blocks: protocols.short_recv_num,
            block_size: protocols.short_recv_size,
            short_limit: protocols.longest_short(),
        }
    }
}
