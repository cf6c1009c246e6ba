//! The system calls that nothing in a sandbox may make.
//!
//! Calls newer than [`LAST_REVIEWED`] are refused as unknown, so a new kernel adds nothing to what
//! an agent can reach. That gives the effect of a list of allowed calls from a much shorter
//! program, which matters because the kernel compiles it for each sandbox.

use std::collections::BTreeMap;

use libc::{c_int, c_long};
use seccompiler::SeccompCmpOp::{Eq, MaskedEq, Ne};
use seccompiler::{
    BackendError, BpfProgram, SeccompAction, SeccompCmpArgLen, SeccompCmpOp, SeccompCondition,
    SeccompFilter, SeccompRule, sock_filter,
};

/// `mseal`. From 424 on, every architecture has the same numbers; those of x32 are far above.
const LAST_REVIEWED: u32 = 462;
const SYS_STATMOUNT: c_long = 457;
const SYS_LISTMOUNT: c_long = 458;

/// Refused with ENOSYS, on which libraries fall back to older calls. A filter cannot see the flags
/// of `clone3`, nor what goes through `io_uring`.
const ABSENT: &[c_long] = &[
    libc::SYS_clone3,
    libc::SYS_io_uring_setup,
    libc::SYS_io_uring_enter,
    libc::SYS_io_uring_register,
    SYS_STATMOUNT,
    SYS_LISTMOUNT,
];

/// Refused with EPERM.
const FORBIDDEN: &[c_long] = &[
    // Reaching into other processes.
    libc::SYS_kcmp,
    libc::SYS_migrate_pages,
    libc::SYS_move_pages,
    libc::SYS_pidfd_getfd,
    libc::SYS_process_madvise,
    libc::SYS_process_vm_readv,
    libc::SYS_process_vm_writev,
    libc::SYS_ptrace,
    // Namespaces, mounts and ways around them.
    libc::SYS_chroot,
    libc::SYS_fsconfig,
    libc::SYS_fsmount,
    libc::SYS_fsopen,
    libc::SYS_fspick,
    libc::SYS_mount,
    libc::SYS_mount_setattr,
    libc::SYS_move_mount,
    libc::SYS_name_to_handle_at,
    libc::SYS_open_by_handle_at,
    libc::SYS_open_tree,
    libc::SYS_pivot_root,
    libc::SYS_setns,
    libc::SYS_umount2,
    libc::SYS_unshare,
    // Parts of the kernel that no namespace covers, or that exploits favour.
    libc::SYS_add_key,
    libc::SYS_bpf,
    libc::SYS_fanotify_init,
    libc::SYS_keyctl,
    libc::SYS_perf_event_open,
    libc::SYS_personality,
    libc::SYS_request_key,
    libc::SYS_syslog,
    libc::SYS_userfaultfd,
    #[cfg(target_arch = "x86_64")]
    libc::SYS_modify_ldt,
    #[cfg(target_arch = "x86_64")]
    libc::SYS_uselib,
    // Running the machine. These need capabilities as well.
    libc::SYS_acct,
    libc::SYS_clock_settime,
    libc::SYS_delete_module,
    libc::SYS_finit_module,
    libc::SYS_init_module,
    libc::SYS_kexec_file_load,
    libc::SYS_kexec_load,
    libc::SYS_quotactl,
    libc::SYS_quotactl_fd,
    libc::SYS_reboot,
    libc::SYS_settimeofday,
    libc::SYS_swapoff,
    libc::SYS_swapon,
    #[cfg(target_arch = "x86_64")]
    libc::SYS_ioperm,
    #[cfg(target_arch = "x86_64")]
    libc::SYS_iopl,
];

const NAMESPACES: [c_int; 7] = [
    libc::CLONE_NEWCGROUP,
    libc::CLONE_NEWIPC,
    libc::CLONE_NEWNET,
    libc::CLONE_NEWNS,
    libc::CLONE_NEWPID,
    libc::CLONE_NEWUSER,
    libc::CLONE_NEWUTS,
];

pub(crate) fn install() -> Result<(), seccompiler::Error> {
    let mut rules: BTreeMap<_, _> = FORBIDDEN.iter().map(|&call| (call, Vec::new())).collect();
    let namespaces = NAMESPACES.map(|flag| rule(&[(0, MaskedEq(flag as u64), flag)]));
    rules.insert(libc::SYS_clone, namespaces.into_iter().collect::<Result<_, _>>()?);
    rules.insert(libc::SYS_socket, unusual_sockets()?);
    rules.insert(libc::SYS_socketpair, vec![rule(&[(0, Ne, libc::AF_UNIX)])?]);
    // The agent shares the guest's user id, which is enough to lower its limits.
    rules.insert(libc::SYS_prlimit64, vec![rule(&[(0, Eq, 1)])?]);

    let refuse = SeccompAction::Errno(libc::EPERM as u32);
    let architecture = std::env::consts::ARCH.try_into()?;
    let filter = SeccompFilter::new(rules, SeccompAction::Allow, refuse, architecture)?;
    let mut program = absent_calls();
    program.extend(BpfProgram::try_from(filter)?);
    seccompiler::apply_filter(&program)
}

/// Everything but Unix sockets, TCP, UDP and routing queries. Notably vsock, which knows no
/// network namespace, and the families that load a kernel module when asked for.
fn unusual_sockets() -> Result<Vec<SeccompRule>, BackendError> {
    let families = [libc::AF_UNIX, libc::AF_INET, libc::AF_INET6, libc::AF_NETLINK];
    let protocols = |family| {
        rule(&[(0, Eq, family), (2, Ne, 0), (2, Ne, libc::IPPROTO_TCP), (2, Ne, libc::IPPROTO_UDP)])
    };
    Ok(vec![
        rule(&families.map(|family| (0, Ne, family)))?,
        rule(&[(0, Eq, libc::AF_NETLINK), (2, Ne, libc::NETLINK_ROUTE)])?,
        protocols(libc::AF_INET)?,
        protocols(libc::AF_INET6)?,
    ])
}

/// Matches when every (argument, comparison, value) holds.
fn rule(conditions: &[(u8, SeccompCmpOp, c_int)]) -> Result<SeccompRule, BackendError> {
    let conditions = conditions.iter().map(|(argument, comparison, value)| {
        SeccompCondition::new(*argument, SeccompCmpArgLen::Dword, comparison.clone(), *value as u64)
    });
    SeccompRule::new(conditions.collect::<Result<_, _>>()?)
}

/// Written out because seccompiler has no ranges of calls, and one error for each filter. It only
/// ever refuses, so it can run before the check that kills a call from another architecture.
fn absent_calls() -> BpfProgram {
    let instruction = |code: u32, k, jf| sock_filter { code: code as u16, jt: 0, jf, k };
    let refuse_if = |comparison, number| {
        [
            instruction(libc::BPF_JMP | comparison | libc::BPF_K, number, 1),
            instruction(libc::BPF_RET, libc::SECCOMP_RET_ERRNO | libc::ENOSYS as u32, 0),
        ]
    };
    let mut program = vec![instruction(libc::BPF_LD | libc::BPF_W | libc::BPF_ABS, 0, 0)];
    program.extend(refuse_if(libc::BPF_JGT, LAST_REVIEWED));
    program.extend(ABSENT.iter().flat_map(|&call| refuse_if(libc::BPF_JEQ, call as u32)));
    program
}
