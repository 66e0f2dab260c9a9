//! The few MPI calls that the survey needs, from a library found at run time.
//!
//! Open MPI's handles are addresses of its globals, alike in 4.1 and 5.0. An MPI error ends the
//! job, so return codes say nothing. This process has one thread.

use std::collections::BTreeMap;
use std::ffi::{CStr, c_char, c_int, c_void};
use std::path::Path;
use std::ptr::{self, null_mut};
use std::time::Instant;
use std::{env, mem};

use anyhow::{Context, Result};
use libloading::os::unix::{Library, RTLD_GLOBAL, RTLD_NOW};

type Handle = *mut c_void;
const NULL: Handle = null_mut();

/// Declares the table of functions, each of which returns an `int`.
macro_rules! functions {
    ($($field:ident = $name:literal($($argument:ty),*);)*) => {
        struct Functions {
            $($field: unsafe extern "C" fn($($argument),*) -> c_int,)*
        }

        impl Functions {
            fn find(library: &Library) -> Result<Self> {
                // SAFETY: the types are those of mpi.h, and the library is never unloaded.
                Ok(unsafe { Self { $($field: *library.get($name.as_bytes())?,)* } })
            }
        }
    };
}

functions! {
    init = "MPI_Init"(Handle, Handle);
    finalize = "MPI_Finalize"();
    abort = "MPI_Abort"(Handle, c_int);
    rank = "MPI_Comm_rank"(Handle, *mut c_int);
    size = "MPI_Comm_size"(Handle, *mut c_int);
    send = "MPI_Isend"(*mut u8, c_int, Handle, c_int, c_int, Handle, *mut Handle);
    receive = "MPI_Irecv"(*mut u8, c_int, Handle, c_int, c_int, Handle, *mut Handle);
    test = "MPI_Test"(*mut Handle, *mut c_int, Handle);
    tools_init = "MPI_T_init_thread"(c_int, *mut c_int);
    tools_finalize = "MPI_T_finalize"();
    counter_count = "MPI_T_pvar_get_num"(*mut c_int);
    counter_info = "MPI_T_pvar_get_info"(c_int, *mut c_char, *mut c_int, Handle, Handle, Handle,
        Handle, Handle, Handle, Handle, Handle, Handle, Handle);
    session = "MPI_T_pvar_session_create"(*mut Handle);
    counter = "MPI_T_pvar_handle_alloc"(Handle, c_int, Handle, *mut Handle, *mut c_int);
    read = "MPI_T_pvar_read"(Handle, Handle, *mut u64);
}

/// The start of `mca_base_component_t`, which is alike in 4.1 and 5.0.
#[repr(C)]
struct Component {
    mca_version: [c_int; 3],
    project: [c_char; 16],
    project_version: [c_int; 3],
    framework: [c_char; 32],
    framework_version: [c_int; 3],
    name: [c_char; 64],
}

pub struct Mpi {
    call: Functions,
    world: Handle,
    byte: Handle,
    session: Handle,
    /// Each link's count of bytes sent.
    counters: BTreeMap<String, Handle>,
    /// The name of the PML that won.
    pub pml: String,
    pub rank: usize,
    pub size: usize,
}

/// A send or receive with its buffer. One that is dropped unfinished leaks the buffer.
pub struct Transfer {
    request: Handle,
    buffer: mem::ManuallyDrop<Vec<u8>>,
}

impl Mpi {
    pub fn start(library_dir: &Path) -> Result<Self> {
        const RETRIES: [&str; 2] = ["OMPI_MCA_btl_mx_retries", "OMPI_MCA_pml_ferrule_retries"];
        const LIBRARY: &str = "libmpi.so.40";
        // Debian keeps it on the loader's path instead.
        let path =
            Some(library_dir.join(LIBRARY)).filter(|it| it.exists()).unwrap_or(LIBRARY.into());
        // SAFETY: there is no other thread. Each call gets the pointers that MPI asks for, and
        // `MPI_Init` has filled in the selected component, whose name is a C string.
        unsafe {
            // A connection that fails is to be reported with the others, not to end the job.
            if RETRIES.iter().all(|name| env::var_os(name).is_none()) {
                env::set_var(RETRIES[0], "1000000");
            }
            let library = Library::open(Some(&path), RTLD_NOW | RTLD_GLOBAL);
            let library = mem::ManuallyDrop::new(library.context("cannot load Open MPI")?);
            let call = Functions::find(&library)?;
            let world = library.get::<Handle>(b"ompi_mpi_comm_world")?.into_raw();
            let byte = library.get::<Handle>(b"ompi_mpi_byte")?.into_raw();
            let (mut rank, mut size, mut session) = (0, 0, NULL);
            (call.init)(NULL, NULL);
            (call.rank)(world, &mut rank);
            (call.size)(world, &mut size);
            (call.tools_init)(0, &mut 0);
            (call.session)(&mut session);
            let (rank, size, counters) = (rank as usize, size as usize, BTreeMap::new());
            let chosen = *library.get::<*const Component>(b"mca_pml_base_selected_component")?;
            let pml = CStr::from_ptr((*chosen).name.as_ptr()).to_string_lossy().into();
            let mut mpi = Self { call, world, byte, session, counters, pml, rank, size };
            mpi.counters = mpi.find_counters();
            Ok(mpi)
        }
    }

    fn find_counters(&self) -> BTreeMap<String, Handle> {
        let mut count = 0;
        // SAFETY: `count` is writable.
        unsafe { (self.call.counter_count)(&mut count) };
        let open = |index| {
            let (mut name, mut room, mut handle, no) = ([0; 256], 255, NULL, NULL);
            let info = self.call.counter_info;
            // SAFETY: `name` has the room stated and stays a C string; MPI skips NULL results.
            let name = unsafe {
                info(index, name.as_mut_ptr(), &mut room, no, no, no, no, no, no, no, no, no, no);
                CStr::from_ptr(name.as_ptr()).to_str().ok()?
            };
            let link = name.strip_suffix("_bytes_sent")?.splitn(3, '_').nth(2)?;
            // The PML and the MTL count their messages together, and only pml/cm runs the MTL.
            if ["pml", "coll", "window"].contains(&link) || link == "portals4" && self.pml != "cm" {
                return None;
            }
            // SAFETY: the session is open, and Ferrule's counters are bound to no object.
            let status =
                unsafe { (self.call.counter)(self.session, index, no, &mut handle, &mut 0) };
            (status == 0).then(|| (link.to_owned(), handle))
        };
        (0..count).filter_map(open).collect()
    }

    /// The bytes that each of Ferrule's links has sent so far.
    pub fn bytes_sent(&self) -> BTreeMap<&str, u64> {
        let read = |handle| {
            let mut value = 0;
            // SAFETY: the handle is this session's, and the counter is one 64-bit number.
            unsafe { (self.call.read)(self.session, handle, &mut value) };
            value
        };
        self.counters.iter().map(|(link, &handle)| (link.as_str(), read(handle))).collect()
    }

    pub fn send(&self, buffer: Vec<u8>, to: usize, tag: c_int) -> Transfer {
        self.begin(true, buffer, to, tag)
    }

    pub fn receive(&self, buffer: Vec<u8>, from: usize, tag: c_int) -> Transfer {
        self.begin(false, buffer, from, tag)
    }

    fn begin(&self, sending: bool, buffer: Vec<u8>, peer: usize, tag: c_int) -> Transfer {
        let call = if sending { self.call.send } else { self.call.receive };
        let (mut buffer, mut request) = (mem::ManuallyDrop::new(buffer), NULL);
        let (start, len) = (buffer.as_mut_ptr(), buffer.len() as c_int);
        // SAFETY: the bytes stay put and untouched until `wait` has seen the request finish.
        unsafe { call(start, len, self.byte, peer as c_int, tag, self.world, &mut request) };
        Transfer { request, buffer }
    }

    /// The buffer, unless the deadline comes first.
    pub fn wait(&self, mut transfer: Transfer, deadline: Instant) -> Option<Vec<u8>> {
        let mut done = 0;
        loop {
            for _ in 0..64 {
                // SAFETY: the request is live, and NULL is MPI_STATUS_IGNORE.
                unsafe { (self.call.test)(&mut transfer.request, &mut done, ptr::null_mut()) };
                if done != 0 {
                    return Some(mem::ManuallyDrop::into_inner(transfer.buffer));
                }
            }
            if Instant::now() > deadline {
                return None;
            }
        }
    }

    pub fn finish(self) {
        // SAFETY: MPI has started, and nothing can call it after this.
        unsafe {
            (self.call.tools_finalize)();
            (self.call.finalize)();
        }
    }

    pub fn abort(&self) -> ! {
        // SAFETY: MPI has started.
        unsafe { (self.call.abort)(self.world, 1) };
        std::process::exit(1)
    }
}
