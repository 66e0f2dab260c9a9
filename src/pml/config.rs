//! The PML's own parameters.

#![forbid(unsafe_code)]

use ferrule_base::params::Owner;
use ferrule_engine::worker::Links;

ferrule_base::params! {
    /// What the PML has beside the parameters of its protocols and links.
    pub struct Config {
        priority: i32 = "60", Number(0, 1000), "Rank among the PMLs, where several are named";
        links: Vec<String> = "shm,rc,ud,tcp", List,
            "The links that may be used; a peer gets the first of shm, rc, ud and tcp that is \
             listed and reaches it";
        progress_thread: bool = "1", Flag,
            "Move long messages, non-blocking collectives and one-sided operations while the rank \
             is outside MPI";
    }
}

impl Config {
    pub fn links(&self, owner: Owner) -> Result<Links, String> {
        const NAMES: [&str; 4] = ["shm", "rc", "ud", "tcp"];
        let listed: Vec<_> = self.links.iter().map(|name| name.to_ascii_lowercase()).collect();
        if listed.is_empty() || listed.iter().any(|name| !NAMES.contains(&name.as_str())) {
            return Err(format!(
                "{} is \"{}\", which is not allowed; set it to a list of shm, rc, ud and tcp",
                owner.full_name("links"),
                self.links.join(","),
            ));
        }
        let [shm, rc, ud, tcp] = NAMES.map(|name| listed.iter().any(|it| it == name));
        Ok(Links { shm, rc, ud, tcp })
    }
}
