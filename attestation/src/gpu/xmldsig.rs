//! The one form of XML signature that NVIDIA uses: enveloped, over the whole document.
//!
//! Nothing is looked up by id and no algorithm is chosen by the document. The signature's own
//! subtree, which is all that the digest leaves out, has a fixed shape with no room for content.

use aws_lc_rs::digest::{SHA384, digest};
use base64::{Engine, engine::general_purpose::STANDARD};
use roxmltree::Node;

use super::{
    chain::{Chain, Purpose},
    xml,
};
use crate::{Code, Reason, reason::require, x509::Certificate};

const DSIG: &str = "http://www.w3.org/2000/09/xmldsig#";
const C14N: &str = "http://www.w3.org/2006/12/xml-c14n11";
const ENVELOPED: &str = "http://www.w3.org/2000/09/xmldsig#enveloped-signature";
const ECDSA_SHA384: &str = "http://www.w3.org/2001/04/xmldsig-more#ecdsa-sha384";
const DIGEST_SHA384: &str = "http://www.w3.org/2001/04/xmldsig-more#sha384";

struct Signature {
    content: String,
    digest: Vec<u8>,
    signed_info: String,
    value: Vec<u8>,
    certificates: Vec<Certificate>,
}

/// Returns the chain that signed everything under `root` but the signature.
pub(super) fn verify(root: Node<'_, '_>, name: &str) -> Result<Chain, Reason> {
    let signature = read(root).ok_or_else(|| {
        let form = "one enveloped ECDSA P-384 signature over the whole document";
        Reason::new(Code::RimSignature, format!("{name} does not have {form}"))
    })?;
    require!(
        digest(&SHA384, signature.content.as_bytes()).as_ref() == signature.digest,
        RimSignature,
        "{name} was changed after it was signed"
    );
    let chain = Chain::build(&signature.certificates, Purpose::Rim)?;
    require!(
        chain.signed(signature.signed_info.as_bytes(), &signature.value),
        RimSignature,
        "{name} is not signed by its certificate, {:?}",
        chain.leaf.name()
    );
    Ok(chain)
}

fn read(root: Node<'_, '_>) -> Option<Signature> {
    let signatures = root.descendants().filter(|node| node.has_tag_name((DSIG, "Signature")));
    let [signature] = signatures.collect::<Vec<_>>().try_into().ok()?;
    let [info, value, key] = children(signature, ["SignedInfo", "SignatureValue", "KeyInfo"])?;
    let [form, method, reference] =
        children(info, ["CanonicalizationMethod", "SignatureMethod", "Reference"])?;
    let [transforms, hash, digest] =
        children(reference, ["Transforms", "DigestMethod", "DigestValue"])?;
    let [first, second] = children(transforms, ["Transform", "Transform"])?;
    let [data] = children(key, ["X509Data"])?;

    let algorithms = [form, method, first, second, hash].map(|node| node.attribute("Algorithm"));
    if algorithms != [C14N, ECDSA_SHA384, ENVELOPED, C14N, DIGEST_SHA384].map(Some)
        || reference.attribute("URI") != Some("")
        || signature.parent() != Some(root)
    {
        return None;
    }
    let certificates = data.children().filter(Node::is_element).map(|node| {
        let der = base64(node).filter(|_| node.has_tag_name((DSIG, "X509Certificate")))?;
        Certificate::parse(&der)
    });
    Some(Signature {
        content: xml::canonical(root, Some(signature))?,
        digest: base64(digest)?,
        signed_info: xml::canonical(info, None)?,
        value: base64(value)?,
        certificates: certificates.collect::<Option<_>>()?,
    })
}

/// The child elements, if they are exactly these.
fn children<'a, 'input, const N: usize>(
    parent: Node<'a, 'input>,
    names: [&str; N],
) -> Option<[Node<'a, 'input>; N]> {
    let found: Vec<_> = parent.children().filter(Node::is_element).collect();
    let are_named = found.iter().zip(names).all(|(node, name)| node.has_tag_name((DSIG, name)));
    found.try_into().ok().filter(|_| are_named)
}

fn base64(node: Node<'_, '_>) -> Option<Vec<u8>> {
    let [] = children(node, [])?;
    STANDARD.decode(node.text()?.split_ascii_whitespace().collect::<String>()).ok()
}
