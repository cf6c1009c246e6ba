// What the operator who is signed in may do. The hub enforces it, and logs each attempt beyond it.

const HOLDERS = {
  audit: "auditor or admin",
  read: "approver or admin",
  approve: "approver or admin",
  administer: "admin",
};

let held = [];

export function setRights(rights) {
  held = rights;
}

export const may = (right) => held.includes(right);
export const needs = (right) => `This needs the role ${HOLDERS[right]}.`;
