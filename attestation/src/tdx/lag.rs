//! Names the components that keep a platform from Intel's current level. This only explains a
//! rating; it never makes one.

use dcap_qvl::{
    QuoteCollateralV3,
    intel::PckExtension,
    qe_identity::QeIdentity,
    quote::Quote,
    tcb_info::{SvnComponent, SvnShortfall, TcbInfo, TcbStatus},
};

/// Where ISVSVN is in an enclave's report.
const ISVSVN: usize = 258;

pub(super) fn describe(
    quote: &Quote,
    pck: &PckExtension,
    intel: &QuoteCollateralV3,
) -> Vec<String> {
    let platform = platform(quote, pck, &intel.tcb_info).into_iter().flatten().map(|short| {
        let name = match short.component {
            SvnComponent::Sgx(index) => format!("SGX component {index}"),
            SvnComponent::Tdx(index) => format!("TDX component {index}"),
            SvnComponent::PceSvn => "the PCE's SVN".to_owned(),
            SvnComponent::TdxModuleIsvSvn => "the TDX module's SVN".to_owned(),
        };
        (name, short.have, short.needs)
    });
    let enclave = quoting_enclave(quote, &intel.qe_identity)
        .map(|(found, required)| ("the quoting enclave's SVN".to_owned(), found, required));
    let describe = |(name, found, required)| format!("{name} is {found} and must be {required}");
    platform.chain(enclave).map(describe).collect()
}

fn is_current(status: TcbStatus) -> bool {
    use TcbStatus::{OutOfDate, OutOfDateConfigurationNeeded, Revoked};
    !matches!(status, OutOfDate | OutOfDateConfigurationNeeded | Revoked)
}

fn platform(quote: &Quote, pck: &PckExtension, tcb_info: &str) -> Option<Vec<SvnShortfall>> {
    let info: TcbInfo = serde_json::from_str(tcb_info).ok()?;
    let svn = &quote.report.as_td10()?.tee_tcb_svn;
    let levels = info.tcb_levels.iter().filter(|level| is_current(level.tcb_status));
    let gaps =
        levels.filter_map(|level| level.shortfalls(&pck.cpu_svn, pck.pce_svn, Some(svn)).ok());
    let mut nearest = gaps.min_by_key(Vec::len).unwrap_or_default();

    let module = info.tdx_module_identity(svn).ok().flatten();
    let levels = module.into_iter().flat_map(|module| &module.tcb_levels);
    let levels = levels.filter(|level| is_current(level.tcb_status));
    nearest.extend(levels.min_by_key(|level| level.tcb.isvsvn).and_then(|it| it.shortfall(svn)));
    Some(nearest)
}

fn quoting_enclave(quote: &Quote, qe_identity: &str) -> Option<(u16, u16)> {
    let identity: QeIdentity = serde_json::from_str(qe_identity).ok()?;
    let found = u16::from_le_bytes(*quote.qe_report().get(ISVSVN..)?.first_chunk()?);
    let levels = identity.tcb_levels.iter().filter(|level| is_current(level.tcb_status));
    let required = levels.map(|level| level.tcb.isvsvn).min()?;
    (found < required).then_some((found, required))
}
